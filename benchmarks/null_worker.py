"""A real worker whose backend answers every job at once, so that all that is left is the fleet's own cost."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from engine.config import ModelInfo
from engine.core.messages import SchedulerStats
from engine.errors import EngineError, ModelError
from engine.options import Options
from engine.results import Choice, Delta, Result, Usage
from fleet.connection import connect
from fleet.settings import Settings
from worker.backends.base import Event
from worker.service import Service, Timeouts

_TEXT = "A null engine always gives this answer, which is as long as a short real one would be, more or less."
_RESULT = Result((Choice(0, _TEXT, "stop", ()),), Usage(20, 24, 44, 0, 0.01), 0, revision="null")
_STEP_S = 0.01


class NullBackend:
    """A `Backend` that answers each job at its next step. No job lasts long enough to be cancelled or suspended."""

    def __init__(self) -> None:
        self.info = ModelInfo("null", 1, 1, frozenset(), Options(), "cpu", max_sequences=1024, cache_blocks=1)
        self.load = SchedulerStats()
        self.failure: EngineError | None = None
        self.reloading = False
        self._listeners: SimpleQueue[Callable[[Event], None]] = SimpleQueue()
        threading.Thread(target=self._answer_forever, daemon=True).start()

    @property
    def idle(self) -> bool:
        return not self.backlog

    @property
    def backlog(self) -> int:
        return self._listeners.qsize()

    @property
    def wants_more(self) -> bool:
        return self.backlog <= self.info.max_sequences // 8

    def start(self, prompt: Any, options: Any, listener: Callable[[Event], None], *_: Any, **__: Any) -> int:
        self._listeners.put(listener)
        return 0

    def cancel(self, job_id: int) -> None:
        pass

    def suspend(self, job_id: int, only_unstarted: bool = False) -> None:
        pass

    def completion_tokens(self, job_id: int) -> int:
        return 0

    def has_begun(self, job_id: int) -> bool:
        return False

    def release(self, session: str) -> None:
        pass

    def reload(self, weights: str) -> None:
        raise ModelError("The null backend has no weights.")

    def close(self, reason: str = "") -> None:
        pass

    def _answer_forever(self) -> None:
        while True:
            time.sleep(_STEP_S)
            self.load.steps += 1
            for listener in [self._listeners.get() for _ in range(self.backlog)]:
                listener(Delta(0, 0, _TEXT))
                listener(_RESULT)


if __name__ == "__main__":
    with connect(Settings.from_environment()) as fleet:
        Service(fleet, "null", Timeouts()).run(lambda weights: NullBackend(), "127.0.0.1", 0)
