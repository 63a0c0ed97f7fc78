"""Decides what a retry generates again: which jobs, which of their choices, and with which options and seed."""

import json
from collections.abc import Collection
from dataclasses import dataclass, replace

from engine.errors import RequestError
from engine.options import Options, check_together
from engine.prompts import Chat, Turns
from fleet.errors import InputError
from fleet.protocol.jobs import Request
from fleet.store.retrying import Candidate
from producer.intake.pages import job_seed

_FIXED_OPTIONS = ("n", "seed")
_COMPLETE = ("stop", "length")
_WHOLE_JOB = ()


def id_set(ids: str | int | Collection[str | int] | None) -> frozenset[str] | None:
    """Turn one custom id, or several, into a set of texts."""
    if ids is None:
        return None
    if isinstance(ids, str | int):
        return frozenset([str(ids)])
    return frozenset(map(str, ids))


@dataclass(frozen=True, slots=True)
class Retry:
    """What the user asked a retry to do."""

    options: Options
    """These override the rows' own options."""
    finish_reasons: Collection[str]
    ids: Collection[str] | None
    reseed: bool

    def __post_init__(self) -> None:
        for name in _FIXED_OPTIONS:
            if name in self.options.model_fields_set:
                raise InputError(
                    f"A retry cannot set {name}. To get other samples, use --reseed or enqueue a new run.",
                    code="invalid_option",
                )

    def redo(self, job: Candidate, round_number: int) -> tuple[int, str] | None:
        """Return the job's new seed and its new request as JSON, or None to leave the job as it is."""
        custom_id = json.loads(job.custom_id_json)
        if self.ids is not None and custom_id not in self.ids:
            return None
        request = Request.loads(job.request_json)
        choices = self._choices_to_redo(job, request)
        if choices is None:
            return None

        options = self.options.over(request.options)
        try:
            check_together(options, isinstance(request.prompt, Chat | Turns))
        except RequestError as error:
            message = f"Nothing was retried. For the job {custom_id!r}, {error}."
            raise InputError(message, code="invalid_option") from None

        # The other choices can be kept only if all of them are stored. Beams depend on each other, so none is kept.
        stored_count = len(job.result.choices)
        if 0 < len(choices) < stored_count and stored_count == options.n and options.beam_width == 1:
            request = replace(request, options=options, choices=choices, kept_from=job.result.revision)
        else:
            request = replace(request, options=options, choices=None, kept_from=None)
        seed = job_seed(job.seed, -round_number) if self.reseed else job.seed
        return seed, request.dumps()

    def _choices_to_redo(self, job: Candidate, request: Request) -> tuple[int, ...] | None:
        """Return the indexes of the choices, or `_WHOLE_JOB`, or None if nothing of the job is to be redone."""
        stored = job.result.choices
        if self.finish_reasons:
            matching = tuple(choice.index for choice in stored if choice.finish_reason in self.finish_reasons)
            return matching or None
        if self.ids is not None:
            return _WHOLE_JOB
        incomplete = tuple(choice.index for choice in stored if choice.finish_reason not in _COMPLETE)
        return incomplete or request.choices or _WHOLE_JOB
