"""A backend without a model. It takes its time as an engine does, and its right text can be computed anywhere."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from hashlib import blake2b

from engine.config import ModelInfo
from engine.core.messages import SchedulerStats
from engine.errors import EngineError, ModelError
from engine.options import Options
from engine.prompts import Prompt
from engine.results import Choice, Delta, FinishReason, Result, Snapshot, Suspended, Usage, status_of
from worker.backends.base import Event

MAX_SEQUENCES = 16
PROMPT_TOKENS = 7

_REVISION = "scripted"
_STEP_S = 0.1
_TOKEN_BYTES = 2
_VOCAB_SIZE = 256**_TOKEN_BYTES
_TOKEN_CHARACTERS = 5


def right_text(prompt: str, seed: int, index: int, token_count: int) -> str:
    """The text that a choice has after so many tokens, wherever it ran and however often it was interrupted."""
    return _text(_token(prompt, seed, index, position) for position in range(token_count))


def _token(prompt: Prompt, seed: int, index: int, position: int) -> int:
    # A CRC would not do. It is linear, so two jobs that share their first token would share all the others too.
    digest = blake2b(f"{prompt} {seed} {index} {position}".encode(), digest_size=_TOKEN_BYTES).digest()
    return int.from_bytes(digest)


def _text(token_ids: Iterable[int]) -> str:
    return "".join(f"{token_id:04x} " for token_id in token_ids)


@dataclass(slots=True)
class _Job:
    prompt: Prompt
    seed: int
    max_tokens: int
    listener: Callable[[Event], None]
    urgent: bool
    tokens: dict[int, list[int]]
    """The output so far, by the index of its choice."""
    has_begun: bool = False
    is_cancelled: bool = False
    is_suspended: bool = False

    def advance(self) -> list[Event]:
        """Give each choice one token. After a resumption the earlier text is sent again, as the engine does."""
        deltas: list[Event] = []
        for index, token_ids in self.tokens.items():
            sent_count = len(token_ids) if self.has_begun else 0
            token_ids.append(_token(self.prompt, self.seed, index, len(token_ids)))
            deltas.append(Delta(index, sent_count * _TOKEN_CHARACTERS, _text(token_ids[sent_count:])))
        self.has_begun = True
        return deltas

    def last_event(self) -> Event | None:
        """How the job ends now, or None if it goes on."""
        if all(len(token_ids) >= self.max_tokens for token_ids in self.tokens.values()):
            return self._result("length")
        if self.is_cancelled:
            return self._result("cancelled")
        if self.is_suspended:
            snapshot = Snapshot(_REVISION, tuple(map(tuple, self.tokens.values())), 0.0, 0, None)
            return Suspended(snapshot, self._result("cancelled"))
        return None

    def _result(self, reason: FinishReason) -> Result:
        choices = tuple(Choice(index, _text(ids), reason, tuple(ids)) for index, ids in self.tokens.items())
        completion_tokens = sum(map(len, self.tokens.values()))
        usage = Usage(PROMPT_TOKENS, completion_tokens, PROMPT_TOKENS + completion_tokens)
        return Result(choices, usage, self.seed, status=status_of(choices, None), revision=_REVISION)


class ScriptedBackend:
    """A `Backend` that runs `max_sequences` jobs at a time, and gives each a token at every step."""

    def __init__(self, max_sequences: int = MAX_SEQUENCES, step_s: float = _STEP_S) -> None:
        self._step_s = step_s
        self.info = ModelInfo(
            revision=_REVISION,
            vocab_size=_VOCAB_SIZE,
            context_tokens=1024,
            eos_token_ids=frozenset(),
            defaults=Options(),
            device="cpu",
            max_sequences=max_sequences,
            cache_blocks=1,
        )
        self.load = SchedulerStats()
        self.failure: EngineError | None = None
        self.reloading = False
        self.trouble: str | None = None
        self.is_hung = False
        self._lock = threading.Lock()
        self._jobs: dict[int, _Job] = {}
        self._job_ids = itertools.count()
        threading.Thread(target=self._run, daemon=True).start()

    @property
    def idle(self) -> bool:
        return not self._jobs

    @property
    def backlog(self) -> int:
        return max(0, len(self._jobs) - self.info.max_sequences)

    @property
    def wants_more(self) -> bool:
        return self.backlog <= self.info.max_sequences // 8

    def start(
        self,
        prompt: Prompt,
        options: Options,
        listener: Callable[[Event], None],
        resume: Snapshot | None = None,
        urgent: bool = False,
        choices: tuple[int, ...] | None = None,
    ) -> int:
        indexes = choices or range(options.n)
        earlier = resume.token_ids if resume else [()] * len(indexes)
        tokens = {index: list(token_ids) for index, token_ids in zip(indexes, earlier, strict=True)}
        with self._lock:
            if self.failure:
                raise self.failure
            job_id = next(self._job_ids)
            self._jobs[job_id] = _Job(prompt, options.seed or 0, options.max_tokens or 1, listener, urgent, tokens)
        return job_id

    def cancel(self, job_id: int) -> None:
        if job := self._jobs.get(job_id):
            job.is_cancelled = True

    def suspend(self, job_id: int, only_unstarted: bool = False) -> None:
        job = self._jobs.get(job_id)
        if job and not (only_unstarted and job.has_begun):
            job.is_suspended = True

    def completion_tokens(self, job_id: int) -> int:
        job = self._jobs.get(job_id)
        return sum(map(len, job.tokens.values())) if job else 0

    def has_begun(self, job_id: int) -> bool:
        job = self._jobs.get(job_id)
        return job is not None and job.has_begun

    def release(self, session: str) -> None:
        pass

    def reload(self, weights: str) -> None:
        raise ModelError("The scripted backend has no weights.")

    def close(self, reason: str = "The engine was closed.") -> None:
        """It takes no lock, so a signal handler or a listener may call it."""
        self.failure = self.failure or EngineError(reason)

    def _run(self) -> None:
        while not self.failure:
            if not self.is_hung:
                self._step()
            time.sleep(self._step_s)
        with self._lock:
            lost_jobs = list(self._jobs.values())
            self._jobs.clear()
        for job in lost_jobs:
            job.listener(self.failure)

    def _step(self) -> None:
        with self._lock:
            in_order = sorted(self._jobs.items(), key=lambda item: (not item[1].has_begun, not item[1].urgent))
        for place, (job_id, job) in enumerate(in_order):
            if self.failure:
                return
            events = job.advance() if place < self.info.max_sequences and not job.last_event() else []
            if last_event := job.last_event():
                events.append(last_event)
                with self._lock:
                    del self._jobs[job_id]
            for event in events:
                job.listener(event)
        running = len(self._jobs) - self.backlog
        self.load = replace(self.load, steps=self.load.steps + 1, running=running, waiting=self.backlog)
