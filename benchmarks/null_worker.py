"""A real worker whose engine answers every job at once, so that all that is left is the fleet's own cost."""

import threading
import time
from queue import SimpleQueue
from typing import Any

from engine.api import Engine
from engine.config import ModelInfo
from engine.core.messages import SchedulerStats
from engine.options import Options
from engine.results import Choice, Delta, Result, Usage
from engine.text.generation import Listener
from fleet.connection import connect
from fleet.settings import Settings
from worker.service import Patience, Service

_TEXT = "A null engine always gives this answer, which is as long as a short real one would be, more or less."
_RESULT = Result((Choice(0, _TEXT, "stop", ()),), Usage(20, 24, 44, 0, 0.01), 0, revision="null")
_STEP_S = 0.01


class NullEngine(Engine):
    def __init__(self) -> None:
        self.info = ModelInfo("null", 1, 1, frozenset(), Options(), "cpu", max_sequences=1024, cache_blocks=1)
        self.load, self.failure, self._jobs, self.reloading = SchedulerStats(), None, {}, False
        self._listeners: SimpleQueue[Listener] = SimpleQueue()
        threading.Thread(target=self._answer_forever, daemon=True).start()

    @property
    def backlog(self) -> int:
        return self._listeners.qsize()

    def start(self, prompt: Any, options: Any, listener: Listener, *_: Any, **__: Any) -> int:
        self._listeners.put(listener)
        return 0

    def close(self, reason: str = "") -> None:
        pass

    def _answer_forever(self) -> None:
        while True:
            time.sleep(_STEP_S)
            for listener in [self._listeners.get() for _ in range(self.backlog)]:
                listener(Delta(0, 0, _TEXT))
                listener(_RESULT)


if __name__ == "__main__":
    with connect(Settings.from_environment()) as fleet:
        Service(fleet, "null", Patience()).run(lambda weights: NullEngine(), "127.0.0.1", 0)
