"""`TroubleReport`, which tells the worker's status and its log why calls are waiting."""

import logging
import math

from worker.backends.remote.client.call import Call
from worker.backends.remote.client.faults import FailedTryError

log = logging.getLogger(__name__)

_LOG_INTERVAL_S = 30
_NOTABLE_SILENCE_S = 60


class TroubleReport:
    """There is trouble while a call that has failed has no new output, or while the server is silent for long."""

    def __init__(self, url: str) -> None:
        self._subject = f"The server at {url}"
        self._waiting: set[int] = set()
        self._cause = ""
        self._is_silent = False
        self._progress = 0
        self._heard_at = math.inf
        self._logged_at = -math.inf
        self._is_logged = False

    @property
    def text(self) -> str | None:
        """Any thread may read this."""
        if self._waiting:
            return self._cause
        if self._is_silent:
            return f"{self._subject} has sent nothing for more than {_NOTABLE_SILENCE_S} s."
        return None

    def note_waiting(self, call: Call, fault: FailedTryError, is_suspect: bool) -> None:
        cause = f"{self._subject} {fault.what}."
        if fault.retry_after_s:
            cause += f" It asks for a pause of {math.ceil(fault.retry_after_s)} s."
        if is_suspect:
            cause += " It does so only for some rows."
        self._cause = cause
        self._waiting.add(id(call))

    def note_no_longer_waiting(self, call: Call) -> None:
        self._waiting.discard(id(call))

    def tick(self, now: float, in_flight: int, progress: int) -> None:
        if not in_flight or progress != self._progress:
            self._heard_at = now
        self._heard_at = min(self._heard_at, now)
        self._is_silent = now - self._heard_at > _NOTABLE_SILENCE_S
        has_progressed = progress != self._progress
        self._progress = progress

        text = self.text
        if text and now - self._logged_at >= _LOG_INTERVAL_S:
            log.warning("%s The jobs are waiting for it.", text)
            self._logged_at = now
            self._is_logged = True
        elif not text and self._is_logged and has_progressed:
            log.info("%s is answering again.", self._subject)
            self._is_logged = False
