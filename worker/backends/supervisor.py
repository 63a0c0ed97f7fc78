"""Keeps an engine running: it replaces one that dies or hangs, and gives up on one that never works."""

import logging
from collections.abc import Callable
from functools import partial

from engine.errors import EngineError
from engine.handle import Handle
from engine.options import Options
from fleet.errors import TokenmillError
from worker.backends.base import Backend

log = logging.getLogger(__name__)

TICK_S = 0.25
_LEAST_STALL_S = 60
_MOST_CRASHES_IN_A_ROW = 16  # Well above what it takes to isolate a poison job: see `poison_jobs`.


class Supervisor:
    def __init__(self, load: Callable[[], Backend], stall_s: float | None) -> None:
        self._load, self._stall_s = load, stall_s
        self.backend = load()
        self.exit_reason: str | None = None
        """Why this worker must withdraw."""
        self._closing = False
        self._crashes = self._steps = 0
        self.quiet_s = self._longest_s = 0.0

    def note_success(self) -> None:
        self._crashes = 0

    def retire(self) -> None:
        """The worker is stopping, so no engine is started any more."""
        self._closing = True

    def tick(self) -> None:
        if self.backend.failure:
            if not (self._closing or self.exit_reason):
                self._replace()
            return
        # Ticks are counted instead of the clock, so that a worker that was frozen does not take that for a hang.
        if self.backend.load.steps != self._steps or self.backend.idle:
            self._steps, self._longest_s, self.quiet_s = self.backend.load.steps, max(self._longest_s, self.quiet_s), 0
        elif (quiet_s := self.quiet_s + TICK_S) < self._patience_s():
            self.quiet_s = quiet_s
        else:
            self.quiet_s = 0
            self.backend.close(f"The engine made no step for {quiet_s:.0f} s.")

    def _patience_s(self) -> float:
        return self._stall_s or max(_LEAST_STALL_S, 10 * self._longest_s, 5 * self.backend.info.warm_up_s)

    def _replace(self) -> None:
        self._crashes += 1
        log.error("%s Its jobs go back to the queue.", self.backend.failure)
        self.backend.close()
        if self._crashes >= _MOST_CRASHES_IN_A_ROW:
            self.exit_reason = (
                f"its engine failed {self._crashes} times without finishing a job. {self.backend.failure}"
            )
            return
        backend = None
        try:
            backend = self._load()
            start_trivial_job = partial(backend.start, (0,), Options(max_tokens=2, ignore_eos=True))
            Handle(start_trivial_job, backend.cancel).result(self._patience_s())
            self.backend = backend
        except (TokenmillError, EngineError, TimeoutError) as error:
            self.exit_reason = f"a new engine cannot do even a trivial job. {error}"
            if backend:
                backend.close()
