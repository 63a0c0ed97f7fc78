"""A duty that a thread repeats."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Self

from fleet.errors import UnavailableError

log = logging.getLogger(__name__)

_LOG_EVERY_S = 30


class PeriodicThread:
    """Runs `duty` at once, after every pause, and one last time on exit. A failure is logged and tried again."""

    def __init__(self, name: str, pause_s: float, duty: Callable[[], None], patience_s: float = 10) -> None:
        self._pause_s, self._duty, self._patience_s = pause_s, duty, patience_s
        self._stopping = threading.Event()
        self._quiet_until = 0.0
        self._thread = threading.Thread(target=self._repeat, name=name, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join(self._patience_s)

    def _repeat(self) -> None:
        self._tick()
        while not self._stopping.wait(self._pause_s):
            self._tick()
        self._tick()

    def _tick(self) -> None:
        try:
            self._duty()
        except Exception as error:
            if time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + _LOG_EVERY_S
                known = isinstance(error, UnavailableError)  # Another error's message may quote a row.
                log.warning("The %s will try again. %s", self._thread.name, error if known else "", exc_info=not known)
