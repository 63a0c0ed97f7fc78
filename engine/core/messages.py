"""What the engine's front and its step loop say to each other."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple


@dataclass(frozen=True, slots=True)
class Sampling:
    """A temperature of 0 is greedy, and a `top_k` of 0 is off."""

    temperature: float
    top_k: int
    top_p: float
    seed: int
    min_p: float = 0.0


@dataclass(frozen=True, slots=True)
class Constraint:
    grammar: str
    """In llguidance's format."""
    eos_token_ids: tuple[int, ...]
    thought_opening: int | None = None
    thought_closing: tuple[int, ...] = ()
    """If there are any, the grammar waits for these tokens: after `thought_opening`, or without one from the start."""


@dataclass(frozen=True, slots=True)
class LogitsOptions:
    """The options that `engine.model.sampling.logits_processors` applies to a job's logits."""

    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    output_from: int | None = None
    """Where those two begin to count, if that is within the prompt."""
    top_logprobs: int | None = None
    constraint: Constraint | None = None


@dataclass(frozen=True, slots=True)
class Beams:
    width: int
    candidates: int
    """Continuations of each beam that are looked at: enough that `width` of them go on, however many end."""
    length_penalty: float
    early_stopping: bool | Literal["never"]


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
    logits_options: LogitsOptions | None = None
    beams: Beams | None = None
    prompt_logprobs: int | None = None
    keeps_tail: bool = False
    """Whether its sequences look for a partly filled block to go on from, and leave theirs behind."""
    hold: str | None = None
    """A name under which the blocks that it leaves are kept from other jobs."""


@dataclass(frozen=True, slots=True)
class Abort:
    """End one choice, or with no `index` the whole job."""

    job_id: int
    index: int | None = None
    only_unstarted: bool = False


@dataclass(frozen=True, slots=True)
class Release:
    hold: str


@dataclass(frozen=True, slots=True)
class ReloadWeights:
    """Sent only when the loop has no job. It answers with a `ModelInfo`, or with a `Refusal` and goes on as it was."""

    weights: str


@dataclass(frozen=True, slots=True)
class Refusal:
    cause: str


Command = Submit | Abort | Release | ReloadWeights

PROMPT = -1
"""In place of a choice's index."""


class Scores(NamedTuple):
    """The log-probability of the token at a position, and those of the likeliest there."""

    job_id: int
    choice: int
    position: int
    logprob: float
    top_ids: tuple[int, ...]
    top_logprobs: tuple[float, ...]


class Fault(NamedTuple):
    """A choice cannot go on."""

    job_id: int
    choice: int
    message: str


Note = Scores | Fault
"""What a step yields beside its tokens."""


@dataclass(frozen=True, slots=True)
class Ended:
    """The last word on a job. Every submitted job gets exactly one."""

    job_id: int
    cause: Literal["finished", "timeout", "aborted"]
    elapsed_s: float
    cached_tokens: int
    time_to_first_token_s: float | None


@dataclass(slots=True)
class SchedulerStats:
    """The scheduler's state, and from `accepted` on its totals, but for `used_blocks`."""

    running: int = 0
    waiting: int = 0
    accepted: int = 0
    used_blocks: int = 0
    preemptions: int = 0
    steps: int = 0
    graph_steps: int = 0
    guesses: int = 0
    right_guesses: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    computed_tokens: int = 0
    output_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Report:
    """What happened since the last report."""

    flat_tokens: tuple[int, ...]
    """Job id, choice index and token id, for each token in turn. Flat, because that is quick to pickle."""
    ended: tuple[Ended, ...]
    load: SchedulerStats
    notes: tuple[Note, ...] = ()

    @property
    def tokens(self) -> Iterator[tuple[int, int, int]]:
        return zip(self.flat_tokens[::3], self.flat_tokens[1::3], self.flat_tokens[2::3], strict=True)
