"""A background thread that calls one function at a fixed interval."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Self

from fleet.errors import UnavailableError

log = logging.getLogger(__name__)

_LOG_INTERVAL_S = 30
"""A function that keeps failing is logged at most this often."""


class PeriodicThread:
    """A context manager that calls `function` on entry, after every `interval_s`, and one last time on exit.

    A failure is logged, and the next call is the retry. The exit waits at most `join_timeout_s` for the last call.
    """

    def __init__(self, name: str, interval_s: float, function: Callable[[], None], join_timeout_s: float = 10) -> None:
        self._interval_s = interval_s
        self._function = function
        self._join_timeout_s = join_timeout_s
        self._stopping = threading.Event()
        self._next_log_at = 0.0
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join(self._join_timeout_s)

    def _run(self) -> None:
        self._call()
        while not self._stopping.wait(self._interval_s):
            self._call()
        self._call()

    def _call(self) -> None:
        try:
            self._function()
        except BaseException as error:  # A panic in a Rust library is no Exception.
            self._log_failure(error)

    def _log_failure(self, error: BaseException) -> None:
        now = time.monotonic()
        if now < self._next_log_at:
            return
        self._next_log_at = now + _LOG_INTERVAL_S
        name = self._thread.name
        if isinstance(error, UnavailableError):
            log.warning("The worker's %s could not do its work, and will try again. %s", name, error)
        else:
            # Another error's message may quote a user's row, so the log shows only its traceback and its type.
            log.warning("The worker's %s had an unexpected error, and will try again.", name, exc_info=error)
