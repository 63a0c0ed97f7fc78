"""What a retry redoes of each job."""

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


@dataclass(frozen=True, slots=True)
class Retry:
    options: Options
    """They override the rows' own."""
    finish_reasons: Collection[str]
    ids: Collection[str] | None
    reseed: bool

    def __post_init__(self) -> None:
        for name in self.options.model_fields_set & {"n", "seed"}:
            raise InputError(f"A retry cannot set {name}. For other samples use --reseed, or enqueue a new run.")

    def redo(self, job: Candidate, round_number: int) -> tuple[int, str] | None:
        custom_id, request = json.loads(job.custom_id_json), Request.loads(job.request)
        if self.ids is not None and custom_id not in self.ids:
            return None
        if (choices := self._choices(job, request)) is None:
            return None
        options = self.options.over(request.options)
        try:
            check_together(options, isinstance(request.prompt, Chat | Turns))
        except RequestError as error:
            raise InputError(f"Nothing was retried. For the job {custom_id!r}, {error}.") from None
        # Beams depend on each other, and choices are kept only if all are there.
        some = 0 < len(choices) < len(job.outcome.choices) == options.n and options.beam_width == 1
        seed = job_seed(job.seed, -round_number) if self.reseed else job.seed
        redone, kept_from = (choices, job.outcome.revision) if some else (None, None)
        return seed, replace(request, options=options, choices=redone, kept_from=kept_from).dumps()

    def _choices(self, job: Candidate, request: Request) -> tuple[int, ...] | None:
        """None leaves the job as it is, and an empty tuple redoes all of it."""
        ended = job.outcome.choices
        if self.finish_reasons:
            return tuple(choice.index for choice in ended if choice.finish_reason in self.finish_reasons) or None
        if self.ids is not None:
            return ()
        unfinished = tuple(choice.index for choice in ended if choice.finish_reason not in ("stop", "length"))
        return unfinished or request.choices or ()
