"""`SilentAllowance`, the number of requests that may be waiting for their first token.

By Little's law, the silent requests on which a server is really working are as many as the first tokens that arrive
within one base latency, which is the time to the first token without a queue. The allowance is a multiple of that
number, much as the window of TCP BBR is. So it grows while first tokens come faster, and stops when only the queue does.
"""

import math
from collections import deque

from worker.backends.remote.client.concurrency.cohort import Cohort, Latency
from worker.backends.remote.client.concurrency.recent_peak import RecentPeak
from worker.backends.remote.client.flight import Flight

FIRST_ALLOWANCE = 32
_LEAST_ALLOWANCE = 16
_BLIND_DOUBLING_S = 1.0
"""Until the server has answered anything, the allowance doubles this often."""

_GAIN_WITHOUT_QUEUE = 4.0
_GAIN_WITH_QUEUE = 1.5
_QUEUE_LATENCY_RATIO = 1.25
_LONGEST_PROMPT_BASE_S = 1.0

_SMALLEST_COHORT = 32
_LARGEST_COHORT = 256
_TELLING_LOAD_RATIO = 1.5
_FLAT_EXPONENT = 0.3
"""In a queue, latency grows in proportion to the load. It is flat if it grows by less than this power of the load."""

_SHORTEST_PROBE_INTERVAL_S = 20
_PROBE_INTERVAL_BASES = 10
_PROBE_UP = 2.0
_PROBE_DOWN = 0.6


class SilentAllowance:
    """Cohorts of requests measure the base latency. Probes at a higher and a lower load keep it true."""

    def __init__(self, most_before_any_answer: int) -> None:
        self.value: float = FIRST_ALLOWANCE
        self.is_long_silence_a_queue = False
        """If it is, the queue that other workers have made is not mistaken for a server that is slow to begin."""
        self._most_before_any_answer = most_before_any_answer
        self._blind_allowance: float = FIRST_ALLOWANCE
        self._has_had_answer = False
        self._base_s = 0.0
        self._gain = _GAIN_WITHOUT_QUEUE
        self._first_token_times: deque[float] = deque()
        self._at_work = RecentPeak()
        self._cohort = Cohort(_SMALLEST_COHORT)
        self._last_latency: Latency | None = None
        self._next_probe_at = math.inf
        self._is_probing = False
        self._was_last_probe_up = False

    @property
    def memory_s(self) -> float:
        """How long a count must be remembered, if requests move in waves."""
        return max(1.0, self._base_s)

    def note_sent(self, flight: Flight, silent_count: int, is_full: bool) -> None:
        """After the first cohort, only requests at the limit are sampled, since the limit is what is being judged."""
        if is_full or self._last_latency is None:
            self._cohort.offer(flight, silent_count)

    def note_first_token(self, now: float) -> None:
        self._has_had_answer = True
        times = self._first_token_times
        times.append(now)
        while times[0] < now - self._base_s:
            times.popleft()
        self._at_work.note(len(times))

    def tick(self, now: float, may_grow: bool) -> None:
        latency = self._cohort.measure(now)
        if latency and self._last_latency is None:
            self._follow_first_cohort(latency)
        if latency and self._cohort.is_complete:
            self._learn_base(latency)
            self._begin_cohort(now, latency)
        if self.is_long_silence_a_queue:
            self._base_s = min(self._base_s, _LONGEST_PROMPT_BASE_S)
        self._at_work.age(now, self.memory_s)
        if self._is_probing:
            return
        wanted = _LEAST_ALLOWANCE + self._gain * self._at_work.value
        if self._last_latency is None:
            wanted = max(wanted, self._blind_allowance)
        if may_grow or wanted < self.value:
            self.value = wanted

    def _follow_first_cohort(self, latency: Latency) -> None:
        self._base_s = latency.seconds
        if not self._has_had_answer:
            doublings = min(int(latency.seconds / _BLIND_DOUBLING_S), 16)
            self._blind_allowance = min(FIRST_ALLOWANCE * 2**doublings, self._most_before_any_answer)

    def _learn_base(self, latency: Latency) -> None:
        if self._last_latency and _is_flat(self._last_latency, latency):
            self._base_s = latency.seconds
        elif latency.seconds < self._base_s:
            self._base_s = math.sqrt(self._base_s * latency.seconds)  # One cohort may be lucky.
        self._last_latency = latency
        if latency.seconds > _QUEUE_LATENCY_RATIO * self._base_s:
            self._gain = _GAIN_WITH_QUEUE
        else:
            self._gain = _GAIN_WITHOUT_QUEUE

    def _begin_cohort(self, now: float, latency: Latency) -> None:
        self._cohort = Cohort(min(max(_SMALLEST_COHORT, int(latency.load / 4)), _LARGEST_COHORT))
        if self._is_probing or self._next_probe_at == math.inf:
            self._is_probing = False
            self._next_probe_at = now + max(_SHORTEST_PROBE_INTERVAL_S, _PROBE_INTERVAL_BASES * self._base_s)
        elif now >= self._next_probe_at:
            self._is_probing = True
            self._was_last_probe_up = not self._was_last_probe_up
            self.value *= _PROBE_UP if self._was_last_probe_up else _PROBE_DOWN


def _is_flat(before: Latency, after: Latency) -> bool:
    """Whether the load has changed and the latency has not, which shows that it is not the wait in our own queue."""
    load_change = abs(math.log(after.load / before.load))
    latency_change = abs(math.log(after.seconds / before.seconds))
    return load_change >= math.log(_TELLING_LOAD_RATIO) and latency_change <= _FLAT_EXPONENT * load_change
