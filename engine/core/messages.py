"""What the engine's front and its step loop say to each other."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Sampling:
    """A temperature of 0 is greedy, and a `top_k` of 0 is off."""

    temperature: float
    top_k: int
    top_p: float
    seed: int


@dataclass(frozen=True, slots=True)
class Submit:
    job_id: int
    prompt: tuple[int, ...]
    choices: tuple[tuple[int, tuple[int, ...]], ...]
    """The index of each choice to generate, with the tokens that it has already."""
    sampling: Sampling
    max_tokens: int
    eos_token_ids: frozenset[int]
    timeout_s: float | None = None
    elapsed_s: float = 0.0
    urgent: bool = False
    """Whether it goes ahead of the jobs that wait."""


@dataclass(frozen=True, slots=True)
class Abort:
    """End one choice, or with no `index` the whole job."""

    job_id: int
    index: int | None = None
    only_unstarted: bool = False


Command = Submit | Abort


@dataclass(frozen=True, slots=True)
class Ended:
    """The last word on a job. Every submitted job gets exactly one."""

    job_id: int
    cause: Literal["finished", "timeout", "aborted"]
    elapsed_s: float
    cached_tokens: int
    time_to_first_token_s: float | None


@dataclass(frozen=True, slots=True)
class Load:
    """The scheduler's state. `accepted` counts every sequence that it was ever given."""

    running: int = 0
    waiting: int = 0
    accepted: int = 0
    used_blocks: int = 0
    preemptions: int = 0
    steps: int = 0
    graph_steps: int = 0


@dataclass(frozen=True, slots=True)
class Report:
    """What happened since the last report."""

    flat_tokens: tuple[int, ...]
    """Job id, choice index and token id, for each token in turn. Flat, because that is quick to pickle."""
    ended: tuple[Ended, ...]
    load: Load

    @property
    def tokens(self) -> Iterator[tuple[int, int, int]]:
        return zip(self.flat_tokens[::3], self.flat_tokens[1::3], self.flat_tokens[2::3], strict=True)
