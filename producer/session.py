"""A generation in several steps, whose KV cache stays on one worker. The history is kept here, so any can go on."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from engine.errors import RequestError
from engine.prompts import Continuation, parse_prompt
from engine.results import Delta
from fleet.errors import InputError, TokenmillError
from fleet.protocol.json_text import to_json
from fleet.store import sessions
from fleet.store.records import read_record
from fleet.store.runs import StoredRun, find_run
from producer.link import Link
from producer.result import Result

Addition = str | Sequence[int] | Sequence[dict[str, Any]] | None


@dataclass(frozen=True, slots=True)
class SessionState:
    model: str
    seed: int
    token_ids: tuple[int, ...] = ()
    output_from: int | None = None
    max_length: int | None = None
    options: dict[str, Any] = field(default_factory=dict)
    worker: str | None = None
    version: int = 1

    @classmethod
    def new(cls, model: str, seed: int | None) -> Self:
        return cls(model, secrets.randbits(53) if seed is None else seed)

    @classmethod
    def load(cls, saved: dict[str, Any], model: str | None) -> "SessionState":
        from pydantic import TypeAdapter, ValidationError

        try:
            state = TypeAdapter(SessionState).validate_python(saved)
        except ValidationError as error:
            raise InputError(f"That is no state from Session.save: {error.errors()[0]['msg']}.") from None
        if state.version != 1:
            raise InputError("That state was saved by a newer Tokenmill. Upgrade this installation.")
        if model not in (None, state.model):
            raise InputError(f"That state holds tokens of {state.model}, not of {model}.")
        return state


class Session:
    def __init__(self, client: object, link: Link, state: SessionState, idle_s: float) -> None:
        from fleet.queue.celery_queue import Queue
        from producer.intake.order import read_options

        self._client, self._link, self._state, self._idle_s = client, link, state, idle_s
        self._defaults = read_options(state.options)
        read_options({"seed": state.seed, "max_length": state.max_length})
        self.name = f"session-{secrets.token_hex(6)}"
        """Of the run that holds its steps."""
        fleet = link.fleet
        self._queue = Queue(fleet.db, fleet.redis_url, state.model)
        options = to_json(self._defaults.given())
        self._run: StoredRun | None = sessions.open_session(fleet.db, self.name, state.model, options, state.seed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def token_ids(self) -> tuple[int, ...]:
        """The history: all that was given and generated."""
        return self._state.token_ids

    def save(self) -> dict[str, Any]:
        """Plain data, from which `Client.session(state=...)` goes on."""
        return asdict(self._state) | {"token_ids": list(self.token_ids)}

    def close(self) -> None:
        """Free the worker's cache."""
        if run := self._run:
            self._run = None
            sessions.close_session(self._link.db, run)

    def generate(self, prompt: Addition = None, **options: Any) -> Result:
        """Add text, token ids or chat messages to the history, or with None nothing, and generate from there."""
        return next(event for event in self.stream(prompt, **options) if isinstance(event, Result))

    def stream(self, prompt: Addition = None, **options: Any) -> Iterator[Delta | Result]:
        """The step's deltas, and then its result. A step that fails or is left early leaves the history as it was."""
        from fleet.store.cancelling import cancel_job
        from producer.follow import follow

        if not self._run:
            raise InputError("The session is closed. Client.session(state=session.save()) goes on from it.")
        fleet, state, run = self._link.fleet, self._state, find_run(self._link.db, self.name)
        run = replace(run, total=run.total + 1)
        request, seed = self._request(prompt, options)

        def send() -> None:
            sessions.add_step(fleet.db, run, seed, to_json({"prompt": prompt}), request, state.worker)
            self._queue.top_up()

        try:
            with fleet.db.patiently():
                for event in follow(fleet, run, (run.total, str(run.total)), self._link.supply(run.model).check, send):
                    if event["type"] == "delta" and event["text"]:
                        yield Delta(0, event["offset"], event["text"])
                result = Result.of(read_record(fleet.db, run, run.total), run.model)
        except BaseException:
            with suppress(TokenmillError):
                cancel_job(fleet.db, run, run.total)
            raise
        if result.error:
            raise InputError(f"The step failed: {result.error.message}.")
        if (given := result.prompt_token_ids) and result.token_ids:
            output_from = max(1, state.output_from - result.truncated_tokens) if state.output_from else len(given)
            worker = sessions.worker_of_step(fleet.db, run)
            self._state = replace(state, token_ids=given + result.token_ids, output_from=output_from, worker=worker)
        yield result

    def _request(self, prompt: Addition, given: dict[str, Any]) -> tuple[str, int]:
        from fleet.protocol.jobs import Request
        from producer.intake.order import read_options

        state, options = self._state, read_options(given | {"return_token_ids": True}).over(self._defaults)
        if options.n > 1:
            raise InputError("A session has one history, so n must be 1. To branch, restore its state in several.")
        try:
            addition = None if prompt is None else parse_prompt(prompt)
            step = Continuation(self.name, state.token_ids, addition, state.output_from, state.max_length)
            request = Request(step, options, stream=True, idle_s=self._idle_s).dumps()
        except (RequestError, ValueError) as error:
            raise InputError(f"The step is invalid: {error}.") from None
        return request, state.seed if options.seed is None else options.seed
