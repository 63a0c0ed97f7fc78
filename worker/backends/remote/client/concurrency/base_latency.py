"""`BaseLatency`, an estimate of the time to the first token of a request that waits in no queue."""

import math

from worker.backends.remote.client.concurrency.cohort import Latency

_TELLING_LOAD_RATIO = 2
_FLAT_EXPONENT = 0.2
"""In a queue, latency grows in proportion to the load. It is flat if it grows by less than this power of the load."""
_FIRST_RECORD_INTERVAL_S = 60
_RECORD_INTERVAL_GROWTH = 2
_RECORD_RATIO = 1.5


class BaseLatency:
    """It follows lower latencies readily, and higher ones only if more load has not made them worse.

    A queue that is mostly other workers' looks just the same. If each worker took it for the base, they would outbid
    each other without end. So the estimate may set a new record only at longer and longer intervals.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._highest_s = 0.0
        self._next_record_at = 0.0
        self._record_interval_s = _FIRST_RECORD_INTERVAL_S

    def assume(self, seconds: float) -> None:
        """Take a first estimate."""
        self.seconds = seconds
        self._highest_s = seconds

    def fall_towards(self, latency: Latency) -> None:
        if latency.seconds < self.seconds:
            self.seconds = math.sqrt(self.seconds * latency.seconds)  # One cohort may be lucky.

    def rise_if_flat(self, now: float, before: Latency, after: Latency) -> bool:
        """Take the latencies of two successive cohorts. Return whether they show that the server has room."""
        load_ratio = after.load / before.load
        if load_ratio < _TELLING_LOAD_RATIO or after.seconds > before.seconds * load_ratio**_FLAT_EXPONENT:
            return False
        if after.seconds > _RECORD_RATIO * self._highest_s:
            if now < self._next_record_at:
                return False
            self._highest_s = after.seconds
            self._next_record_at = now + self._record_interval_s
            self._record_interval_s *= _RECORD_INTERVAL_GROWTH
        self.seconds = max(self.seconds, after.seconds)
        return True
