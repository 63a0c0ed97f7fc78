"""`Retries`, which says how long a failed call waits, and when it is clear that the server fails on this row alone."""

from dataclasses import dataclass, replace

from worker.backends.remote.client.faults import FailedTryError
from worker.backends.remote.client.outage import jittered

_FIRST_DELAY_S = 0.1
_MOST_DOUBLINGS = 16
_LONGEST_DELAY_S = 2.0
_LONGEST_SUSPECT_DELAY_S = 20.0
_LONGEST_DELAY_AFTER_CUTS_S = 600.0
"""An answer that is cut again and again may be billed each time."""

_LONE_FAILURES_OF_SUSPECT = 2
_LONE_REJECTIONS_TO_GIVE_UP = 3
_LONE_SERVER_ERRORS_TO_GIVE_UP = 36
_LEAST_TIME_TO_GIVE_UP_S = 600
_FAILURES_BEFORE_PROBE = 4


@dataclass(slots=True)
class Witnesses:
    """How the server has treated requests in general, which is what a row's failures are compared with."""

    answered: int = 0
    failed: int = 0
    """Only first tries count here, so that rows that always fail do not speak for each other."""


class Retries:
    """The failures of one call. A failure is a lone one if the server has answered most others since the last."""

    def __init__(self, witnesses: Witnesses) -> None:
        self.failures = 0
        self.needs_probe = False
        """Whether there have been no other answers to compare with, so that a trivial request should be sent."""
        self.is_hopeless = False
        """Whether the row should fail."""
        self._witnesses = witnesses
        self._at_last_failure = witnesses
        self._cuts = 0
        self._lone_failures = 0
        self._lone_rejections = 0
        self._lone_server_errors = 0
        self._first_lone_server_error_at = 0.0

    @property
    def is_suspect(self) -> bool:
        """Whether the call keeps failing while others succeed. Its failures then say nothing about the server."""
        return self._lone_failures >= _LONE_FAILURES_OF_SUSPECT

    def note_failure(self, now: float, fault: FailedTryError, is_outage: bool = False) -> float:
        """Return the seconds to wait before the next try."""
        if not self.failures:
            self._witnesses.failed += 1
        answered = self._witnesses.answered - self._at_last_failure.answered
        failed = self._witnesses.failed - self._at_last_failure.failed
        self._at_last_failure = replace(self._witnesses)
        self.failures += 1
        if answered > failed and fault.kind != "rate_limit":
            self._note_lone_failure(now, fault)

        is_server_error = fault.kind in ("server", "overload")
        has_failed_often = is_outage or self.failures >= _FAILURES_BEFORE_PROBE
        self.needs_probe = not answered and (fault.kind == "unclear" or (is_server_error and has_failed_often))

        longest_s = _LONGEST_SUSPECT_DELAY_S if self.is_suspect else _LONGEST_DELAY_S
        delay_s = _doubled_delay_s(self.failures, longest_s)
        if fault.kind == "connection" and fault.had_output:
            self._cuts += 1
            delay_s = max(delay_s, _doubled_delay_s(self._cuts, _LONGEST_DELAY_AFTER_CUTS_S))
        return (fault.retry_after_s or 0) + jittered(delay_s)

    def _note_lone_failure(self, now: float, fault: FailedTryError) -> None:
        self._lone_failures += 1
        if fault.kind == "unclear":
            self._lone_rejections += 1
            self.is_hopeless = self._lone_rejections >= _LONE_REJECTIONS_TO_GIVE_UP
        elif fault.kind in ("server", "overload"):
            if not self._lone_server_errors:
                self._first_lone_server_error_at = now
            self._lone_server_errors += 1
            has_lasted = now - self._first_lone_server_error_at >= _LEAST_TIME_TO_GIVE_UP_S
            self.is_hopeless = has_lasted and self._lone_server_errors >= _LONE_SERVER_ERRORS_TO_GIVE_UP


def _doubled_delay_s(failures: int, longest_s: float) -> float:
    doublings = min(failures - 1, _MOST_DOUBLINGS)
    return min(_FIRST_DELAY_S * 2.0**doublings, longest_s)
