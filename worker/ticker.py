"""A duty that a thread repeats."""

import logging
import threading
from collections.abc import Callable
from typing import Self

from fleet.errors import UnavailableError

log = logging.getLogger(__name__)


class Ticker:
    """Runs `duty` at once, after every pause, and one last time on exit. A failure is logged and tried again."""

    def __init__(self, name: str, pause_s: float, duty: Callable[[], None]) -> None:
        self._pause_s, self._duty = pause_s, duty
        self._stopping = threading.Event()
        self._last_failure = ""
        self._thread = threading.Thread(target=self._repeat, name=name, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()

    def _repeat(self) -> None:
        self._tick()
        while not self._stopping.wait(self._pause_s):
            self._tick()
        self._tick()

    def _tick(self) -> None:
        try:
            self._duty()
            self._last_failure = ""
        except Exception as error:
            if str(error) != self._last_failure:
                unexpected = not isinstance(error, UnavailableError)
                log.warning("The %s will try again: %s", self._thread.name, error, exc_info=unexpected)
            self._last_failure = str(error)
