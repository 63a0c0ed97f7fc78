"""The scheduler's state for a job and for each of its choices."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

from engine.core.beams import BeamSearch
from engine.core.messages import Submit


def compact(numbers: Iterable[int]) -> "array[int]":
    """Token ids or block numbers. CPython fills an array of unsigned integers several times as fast as a signed one."""
    return array("I", numbers)


@dataclass(eq=False, slots=True)
class ScheduledJob:
    """A job's clock runs while at least one of its choices is in the batch."""

    spec: Submit
    unfinished: dict[int, "Sequence"] = field(default_factory=dict)
    search: BeamSearch | None = None
    unscored: int | None = None
    """While the prompt is being scored, the first position whose logits are still needed."""
    cached_tokens: int | None = None
    time_to_first_token_s: float | None = None
    _running: int = 0
    _since: float = 0.0
    _spent_s: float = 0.0

    def enter_batch(self, now: float) -> None:
        if not self._running:
            self._since = now
        self._running += 1

    def leave_batch(self, now: float) -> None:
        self._running -= 1
        if not self._running:
            self._spent_s += now - self._since

    def note_token(self, now: float) -> None:
        if self.time_to_first_token_s is None:
            self.time_to_first_token_s = self.elapsed_s(now)

    def elapsed_s(self, now: float) -> float:
        return self.spec.elapsed_s + self._spent_s + (now - self._since if self._running else 0.0)


@dataclass(eq=False, slots=True)
class Sequence:
    """One choice. `computed` and `pending` count what is planned, and so run ahead of the device."""

    job: ScheduledJob
    index: int
    tokens: "array[int]"
    """The prompt, and the output that has reached the host. Unlike a list, it costs the collector nothing."""
    max_length: int
    # From the job, because they are read for every token.
    job_id: int
    eos_token_ids: frozenset[int]
    computed: int = 0
    """Tokens that have keys and values in `blocks`."""
    pending: int = 0
    """Tokens being sampled in steps that are in flight."""
    slot: int = -1
    blocks: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    """For each full block, a digest of every token up to its end."""
    published: int = 0
    """Leading blocks that were offered for sharing."""
    answered: bool = False
    finished: bool = False

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache. The others must yield logits."""
        return len(self.tokens) - 1 if self.job.unscored is None else self.job.unscored

    @property
    def has_output(self) -> bool:
        return len(self.tokens) + self.pending > len(self.job.spec.prompt)
