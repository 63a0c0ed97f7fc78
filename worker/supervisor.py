"""Keeps an engine running: it replaces one that dies or hangs, and gives up on one that never works."""

import logging
from collections.abc import Callable

from engine.api import Engine
from engine.errors import EngineError
from fleet.errors import TokenmillError

log = logging.getLogger(__name__)

TICK_S = 0.25
_LEAST_STALL_S = 60
_MOST_CRASHES_IN_A_ROW = 16  # Well above what it takes to convict a job: see `blame`.


class Supervisor:
    def __init__(self, load: Callable[[], Engine], stall_s: float | None) -> None:
        self._load, self._stall_s = load, stall_s
        self.engine = load()
        self.verdict: str | None = None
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
        if self.engine.failure:
            if not (self._closing or self.verdict):
                self._replace()
            return
        # Ticks are counted instead of the clock, so that a worker that was frozen does not take that for a hang.
        if self.engine.load.steps != self._steps or self.engine.idle:
            self._steps, self._longest_s, self.quiet_s = self.engine.load.steps, max(self._longest_s, self.quiet_s), 0
        elif (quiet_s := self.quiet_s + TICK_S) < self._patience_s():
            self.quiet_s = quiet_s
        else:
            self.quiet_s = 0
            self.engine.close(f"The engine made no step for {quiet_s:.0f} s.")

    def _patience_s(self) -> float:
        return self._stall_s or max(_LEAST_STALL_S, 10 * self._longest_s, 5 * self.engine.info.warm_up_s)

    def _replace(self) -> None:
        self._crashes += 1
        log.error("%s Its jobs go back to the queue.", self.engine.failure)
        self.engine.close()
        if self._crashes >= _MOST_CRASHES_IN_A_ROW:
            self.verdict = f"its engine failed {self._crashes} times without finishing a job. {self.engine.failure}"
            return
        engine = None
        try:
            engine = self._load()
            engine.submit([0], max_tokens=2, ignore_eos=True).result(self._patience_s())
            self.engine = engine
        except (TokenmillError, EngineError, TimeoutError) as error:
            self.verdict = f"a new engine cannot do even a trivial job. {error}"
            if engine:
                engine.close()
