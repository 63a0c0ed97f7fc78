"""`ConcurrencyController`, which sets the limit of requests in flight from what the server does with them.

The limit has two parts. Requests that are streaming plainly have a place in the server, so there is room for them and
half as many again, as long as more streams give more tokens (`stream_ceiling`). Silent requests may be at work or in
the server's queue, so they get an allowance that follows the time to the first token (`silent_allowance`).
After a 429 or a 503, a lower limit holds for a while (`overload_limit`).
"""

from worker.backends.remote.client.concurrency.overload_limit import OverloadLimit
from worker.backends.remote.client.concurrency.recent_peak import RecentPeak
from worker.backends.remote.client.concurrency.silent_allowance import FIRST_ALLOWANCE, SilentAllowance
from worker.backends.remote.client.concurrency.stream_ceiling import StreamCeiling
from worker.backends.remote.client.flight import Flight

_STREAM_HEADROOM = 1.5
_FORGET_AFTER_IDLE_S = 3
_SHORTEST_REAL_STREAM_S = 0.1
_MOST_BEFORE_ANY_ANSWER = 256


class ConcurrencyController:
    """Tell it of each request, and call `tick` about ten times a second.

    `is_cap_given` says that the operator has chosen `most`, so that many requests can do no harm.
    `streams_promptly` says that the server is known to send each token as it is made.
    """

    def __init__(self, most: int, is_cap_given: bool = False, streams_promptly: bool = False) -> None:
        self.in_flight = 0
        self._most = most
        self._is_cap_given = is_cap_given
        self._streams_promptly = streams_promptly
        self._most_before_any_answer = _MOST_BEFORE_ANY_ANSWER
        if is_cap_given:
            self._most_before_any_answer = most
        elif streams_promptly:
            self._most_before_any_answer = FIRST_ALLOWANCE
        self._overload = OverloadLimit()
        self._streaming = 0
        self._busy_at: float | None = None
        self._start_over()

    @property
    def limit(self) -> int:
        return int(min(self._wanted, self._overload.value, self._most))

    def note_sent(self, flight: Flight) -> None:
        self.in_flight += 1
        self._busy_at = flight.sent_at
        self._silent.note_sent(flight, self.in_flight - self._streaming, room=self.limit - self.in_flight)

    def note_tokens(self, now: float, flight: Flight, count: int) -> None:
        if flight.first_token_at is not None:
            # First tokens are left out of the throughput, or new streams would always seem to raise it.
            self._ceiling.note_tokens(count)
            return
        flight.first_token_at = now
        self._streaming += 1
        self._peak_streaming.note(self._streaming)
        self._silent.note_first_token(now)
        self._overload.note_first_token(now, flight)

    def note_end(self, now: float, flight: Flight) -> None:
        flight.has_ended = True
        self.in_flight -= 1
        self._busy_at = now
        if flight.first_token_at is None:
            return
        self._streaming -= 1
        if self._streams_promptly and now - flight.first_token_at >= _SHORTEST_REAL_STREAM_S:
            self._silent.is_long_silence_a_queue = True

    def note_overload(self, now: float, retry_after_s: float | None) -> None:
        """Back off, because a request that has just ended was one too many."""
        self._overload.note_overload(now, self.in_flight, retry_after_s or 0)

    def tick(self, now: float) -> None:
        if not self.in_flight:
            # The next run may have other jobs, and after an outage the server may be another.
            if self._busy_at is not None and now - self._busy_at >= _FORGET_AFTER_IDLE_S:
                self._busy_at = None
                self._start_over()
            return
        self._peak_streaming.age(now, self._silent.memory_s)
        self._peak_streaming.note(self._streaming)
        self._ceiling.tick(now, self._streaming)
        self._silent.tick(now, may_grow=self._streaming < self._ceiling.value)
        streams = min(_STREAM_HEADROOM * self._peak_streaming.value, self._ceiling.value)
        self._wanted = streams + self._silent.value

    def _start_over(self) -> None:
        self._silent = SilentAllowance(self._most_before_any_answer, is_wary=not self._is_cap_given)
        self._ceiling = StreamCeiling()
        self._peak_streaming = RecentPeak()
        self._wanted = self._silent.value
