"""`Outage`, a circuit breaker: while a server fails every request, only a few are sent."""

import random

_FAILURES_TO_BEGIN = 4
_SHORTEST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 3.0
_LEAST_PATIENCE_S = 2.0
_TRUST_S = 2.0


def jittered(seconds: float) -> float:
    """A random time between half of `seconds` and all of it, so that calls and workers do not come back together."""
    return seconds * random.uniform(0.5, 1)


class Outage:
    """Says whether a request may be sent. The caller gives the time."""

    def __init__(self) -> None:
        self.is_on = False
        self._failures_in_a_row = 0
        self._pause_s = _SHORTEST_PAUSE_S
        self._next_try_at = 0.0
        self._held_until = 0.0
        self._trusted_until = 0.0
        self._tried_at: float | None = None
        self._patience_s = _LEAST_PATIENCE_S

    def is_held(self, now: float) -> bool:
        """Whether a Retry-After has not passed yet."""
        return now < self._held_until

    def allows(self, now: float) -> bool:
        # A model may be silent for minutes. A request that lasts much longer than the failed ones did is good news.
        if self.is_on and self._tried_at is not None and now > self._tried_at + self._patience_s:
            self.is_on = False
        if self.is_held(now):
            return False
        return not self.is_on or now >= self._next_try_at

    def hold(self, until: float) -> None:
        self._held_until = max(self._held_until, until)

    def note_sent(self, now: float) -> None:
        if not self.is_on:
            return
        self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)
        self._next_try_at = now + jittered(self._pause_s)
        if self._tried_at is None:
            self._tried_at = now

    def note_failure(self, now: float, lasted_s: float) -> None:
        if now < self._trusted_until:
            return
        self._failures_in_a_row += 1
        self._tried_at = None
        self._patience_s = _LEAST_PATIENCE_S + 2 * lasted_s
        if not self.is_on and self._failures_in_a_row >= _FAILURES_TO_BEGIN:
            self.is_on = True
            self._next_try_at = now + jittered(self._pause_s)

    def note_first_token(self) -> None:
        """Let requests go again. Until one of them is complete, a single failure brings the outage back."""
        self.is_on = False

    def note_answer(self) -> None:
        self.is_on = False
        self._failures_in_a_row = 0
        self._pause_s = _SHORTEST_PAUSE_S

    def note_answered_probe(self, now: float) -> None:
        """The server works, so the failures are the rows' own. Many such rows in a row must not look like an outage."""
        self._trusted_until = now + _TRUST_S
