"""`Backend`: all that a worker needs of the thing that generates. `engine.Engine` is one."""

from collections.abc import Callable
from typing import Protocol

from engine.config import ModelInfo
from engine.core.messages import SchedulerStats
from engine.errors import EngineError
from engine.options import Options
from engine.prompts import Prompt
from engine.results import Delta, Result, Snapshot, Suspended

Event = Delta | Result | Suspended | EngineError
"""A job gives any number of deltas, and then exactly one of the others."""


class Backend(Protocol):
    """Turns jobs into events. Any thread may call it, and it calls the listeners from a thread of its own."""

    info: ModelInfo
    load: SchedulerStats
    """Its latest counts. `steps` must keep rising while it has jobs, or the worker takes it for hung."""
    failure: EngineError | None
    """Why it can serve no more. The worker then replaces it."""
    reloading: bool

    @property
    def idle(self) -> bool:
        """Whether it has no job."""

    @property
    def backlog(self) -> int:
        """How many sequences were submitted and are not running yet."""

    @property
    def wants_more(self) -> bool:
        """Whether the worker should lease another chunk for it."""

    def start(
        self,
        prompt: Prompt,
        options: Options,
        listener: Callable[[Event], None],
        resume: Snapshot | None = None,
        urgent: bool = False,
        choices: tuple[int, ...] | None = None,
    ) -> int:
        """Start a job and return its id. Raise RequestError if this job cannot be served.

        The job goes on from `resume`, goes ahead of waiting jobs if `urgent`, and generates only `choices`.
        """

    def cancel(self, job_id: int) -> None:
        """End the job with a `Result` that has its text so far."""

    def suspend(self, job_id: int, only_unstarted: bool = False) -> None:
        """End the job with a `Suspended`, from which another worker can go on, unless it finishes first."""

    def completion_tokens(self, job_id: int) -> int:
        """How many tokens a job has so far, or 0 once it has ended."""

    def has_begun(self, job_id: int) -> bool:
        """Whether a job that has not ended has had a token from this backend."""

    def release(self, session: str) -> None:
        """Free the KV cache that a session's last step left."""

    def reload(self, weights: str) -> None:
        """Let the jobs end, and take other weights. Raise ModelError if they cannot be served."""

    def close(self, reason: str = ...) -> None:
        """Stop. Jobs that have not ended get an EngineError with `reason`."""
