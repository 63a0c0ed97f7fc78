"""`LaunchedBackend`, which ties a backend to the process of its server, so that each ends with the other."""

from collections.abc import Callable

from engine.config import ModelInfo
from engine.core.messages import SchedulerStats
from engine.errors import EngineError
from engine.options import Options
from engine.prompts import Prompt
from engine.results import Snapshot
from worker.backends.base import Backend, Event
from worker.backends.remote.launching.process import GuardedProcess


class LaunchedBackend:
    """A `Backend` that passes everything on. The supervisor restarts the server by replacing this."""

    def __init__(self, backend: Backend, process: GuardedProcess, info: ModelInfo) -> None:
        self._backend = backend
        self._process = process
        self.info = info
        process.exit.add_done_callback(lambda _: self._fail_with_process())

    @property
    def load(self) -> SchedulerStats:
        return self._backend.load

    @property
    def failure(self) -> EngineError | None:
        return self._backend.failure

    @property
    def trouble(self) -> str | None:
        return self._backend.trouble

    @property
    def reloading(self) -> bool:
        return self._backend.reloading

    @property
    def idle(self) -> bool:
        return self._backend.idle

    @property
    def backlog(self) -> int:
        return self._backend.backlog

    @property
    def wants_more(self) -> bool:
        return self._backend.wants_more

    def start(
        self,
        prompt: Prompt,
        options: Options,
        listener: Callable[[Event], None],
        resume: Snapshot | None = None,
        urgent: bool = False,
        choices: tuple[int, ...] | None = None,
    ) -> int:
        return self._backend.start(prompt, options, listener, resume, urgent, choices)

    def cancel(self, job_id: int) -> None:
        self._backend.cancel(job_id)

    def suspend(self, job_id: int, only_unstarted: bool = False) -> None:
        self._backend.suspend(job_id, only_unstarted)

    def completion_tokens(self, job_id: int) -> int:
        return self._backend.completion_tokens(job_id)

    def has_begun(self, job_id: int) -> bool:
        return self._backend.has_begun(job_id)

    def release(self, session: str) -> None:
        self._backend.release(session)

    def reload(self, weights: str) -> None:
        self._backend.reload(weights)

    def close(self, reason: str = "The engine is closed.") -> None:
        try:
            self._backend.close(reason)
        finally:
            self._process.stop()

    def _fail_with_process(self) -> None:
        """The server's lines stay in the log. They may quote a prompt, and a failure is stored and shown."""
        if not self._backend.failure:
            self._backend.close(f"{self._process.describe_exit()}. The worker's log has its last lines.")
