"""What a backend asks of a server in one request, and what it learns from each event, in no server's own words."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from hashlib import blake2b
from operator import attrgetter
from typing import Any, NamedTuple, Self

from engine.core.messages import LogitsOptions, Submit
from engine.errors import RequestError
from engine.options import Options
from engine.results import SavedScore

_NO_LOGITS_OPTIONS = LogitsOptions()
_TOKENS_PER_EVENT = 16
"""Each event costs both the server and the worker far more than a token does."""
_TOKENS_PER_EVENT_WITH_TIMEOUT = 4
"""A job can time out only at an event."""
_values_of_submit = attrgetter(*(field.name for field in fields(Submit)))


@dataclass(frozen=True, slots=True)
class ServerSubmit(Submit):
    """The command that starts a job, with what only a server needs to know of it."""

    structured_outputs: dict[str, Any] | None = None
    """The constraint as the user wrote it, since the server compiles it for itself."""
    has_stop_strings: bool = False

    @classmethod
    def of(cls, spec: Submit, options: Options) -> Self:
        values: tuple[Any, ...] = (*_values_of_submit(spec), options.structured_outputs, bool(options.stop))
        return cls(*values)

    @property
    def logits(self) -> LogitsOptions:
        """`logits_options`, or their defaults."""
        return self.logits_options or _NO_LOGITS_OPTIONS


@dataclass(slots=True)
class Segment:
    """A stretch of a choice that one request generates. It may be the same stretch of several adjacent choices."""

    spec: ServerSubmit
    output: tuple[int, ...]
    """The choice's tokens before this segment."""
    max_tokens: int
    min_tokens: int = 0
    """For how many tokens the job's ending tokens are banned."""
    first_index: int = 0
    choice_count: int = 1
    is_constrained: bool = False
    is_streamed: bool = True
    scores_prompt: bool = False
    """Whether the request is only for the log-probabilities of the prompt."""

    @property
    def prompt(self) -> tuple[int, ...]:
        """What the server gets as the prompt."""
        return self.spec.prompt + self.output

    @property
    def prompt_length(self) -> int:
        return len(self.spec.prompt) + len(self.output)

    @property
    def tokens_per_event(self) -> int:
        """How many tokens the server may gather before it sends them."""
        if self.spec.urgent or self.spec.has_stop_strings:
            return 1  # Somebody may be watching, or the next token may be the last that is wanted.
        if self.spec.timeout_s is not None:
            return _TOKENS_PER_EVENT_WITH_TIMEOUT
        return _TOKENS_PER_EVENT

    def seed(self, modulus: int) -> int:
        """The first choice's seed, which is a number below `modulus` plus its index. Servers number their forks so.

        It depends on the position, because the same seed would give a later segment the random numbers of the first.
        """
        digest = blake2b(b"%d %d" % (self.spec.sampling.seed, self.prompt_length), digest_size=8).digest()
        return int.from_bytes(digest) % modulus + self.first_index


class Update(NamedTuple):
    """What one event says about one of a request's choices."""

    tokens: Sequence[int] = ()
    is_last: bool = False
    """Whether the server has ended the choice, for whatever reason."""
    scores: Sequence[SavedScore] = ()
    """One for each of `tokens` if the job wants them, or one for each of the prompt's tokens but the first."""
    cached_tokens: int | None = None
    place: int = 0
    """Which of the request's choices this is about, counted from 0."""
    replay_tokens: int = 0
    """If the stream has lost tokens, how many tokens of the segment must be asked for again without streaming."""
    error: RequestError | None = None
    """Why this choice cannot go on."""
