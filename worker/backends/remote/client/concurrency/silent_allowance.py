"""`SilentAllowance`, the number of requests that may be waiting for their first token.

By Little's law, a server is really working on as many silent requests as it gives first tokens in one base latency,
which is the time to the first token without a queue. The allowance is a multiple of that number, much as the window of
TCP BBR is. It grows while first tokens come faster, and not when only the queue grows.
"""

import math
from collections import deque

from worker.backends.remote.client.concurrency.base_latency import BaseLatency
from worker.backends.remote.client.concurrency.cohort import Cohort, Latency
from worker.backends.remote.client.concurrency.recent_peak import RecentPeak
from worker.backends.remote.client.flight import Flight

FIRST_ALLOWANCE = 32
_LEAST_ALLOWANCE = 16
_BLIND_DOUBLING_S = 1.0
"""Until the server has answered anything, the allowance doubles this often."""

_RAMP_GAIN = 4.0
_STEADY_GAIN = 1.75
_QUEUE_LATENCY_RATIO = 1.3
_LONGEST_PROMPT_BASE_S = 1.0
_SHORTEST_WINDOW_S = 0.5
"""First tokens come in bursts, so their rate is measured over at least this time."""

_SMALLEST_COHORT = 32
_LARGEST_COHORT = 256
_NEARLY_FULL_ROOM = 0.1

_SHORTEST_PROBE_INTERVAL_S = 20
_PROBE_INTERVAL_BASES = 10
_PROBE_UP = 3.0
_PROBE_DOWN = 0.5


class SilentAllowance:
    """Cohorts of requests measure the latency. Probes at a higher and at a lower load keep the base latency true.

    With `is_wary`, a burst that is answered slowly and in order is taken for a queue, whatever the latencies suggest.
    """

    def __init__(self, most_before_any_answer: int, is_wary: bool) -> None:
        self.value: float = FIRST_ALLOWANCE
        self.is_long_silence_a_queue = False
        """If it is, the queue that other workers have made is not mistaken for a server that is slow to begin."""
        self._most_before_any_answer = most_before_any_answer
        self._is_wary = is_wary
        self._blind_allowance: float = FIRST_ALLOWANCE
        self._has_had_answer = False
        self._base = BaseLatency()
        self._is_ramping = True
        self._first_token_times: deque[float] = deque()
        self._first_tokens_in_window = RecentPeak()
        self._cohort = Cohort(_SMALLEST_COHORT)
        self._last_latency: Latency | None = None
        self._next_probe_at = math.inf
        self._is_probing = False
        self._was_last_probe_up = False

    @property
    def memory_s(self) -> float:
        """How long a count must be remembered, if requests move in waves."""
        return max(1.0, self._base_s)

    def note_sent(self, flight: Flight, silent_count: int, room: int) -> None:
        """After the first cohort, only requests at the limit are sampled, since the limit is what is being judged."""
        is_nearly_full = room < max(_SMALLEST_COHORT, _NEARLY_FULL_ROOM * silent_count)
        if is_nearly_full or self._last_latency is None:
            self._cohort.offer(flight, silent_count)

    def note_first_token(self, now: float) -> None:
        self._has_had_answer = True
        times = self._first_token_times
        times.append(now)
        window_began_at = now - self._window_s
        while times[0] < window_began_at:
            times.popleft()
        self._first_tokens_in_window.note(len(times))

    def tick(self, now: float, may_grow: bool) -> None:
        latency = self._cohort.measure(now)
        if latency and self._last_latency is None:
            self._follow_first_cohort(latency)
        if latency and self._cohort.is_complete:
            self._learn_from_cohort(now, latency)
            self._begin_cohort(now, latency, may_grow)
        self._first_tokens_in_window.age(now, self.memory_s)
        if self._is_probing:
            return
        at_work = self._first_tokens_in_window.value * self._base_s / self._window_s
        gain = _RAMP_GAIN if self._is_ramping else _STEADY_GAIN
        wanted = _LEAST_ALLOWANCE + gain * at_work
        if self._last_latency is None:
            wanted = max(wanted, self._blind_allowance)
        if may_grow or wanted < self.value:
            self.value = wanted

    @property
    def _base_s(self) -> float:
        if self.is_long_silence_a_queue:
            return min(self._base.seconds, _LONGEST_PROMPT_BASE_S)
        return self._base.seconds

    @property
    def _window_s(self) -> float:
        return max(_SHORTEST_WINDOW_S, self._base_s)

    def _follow_first_cohort(self, latency: Latency) -> None:
        self._base.assume(latency.seconds)
        if not self._has_had_answer:
            doublings = min(int(latency.seconds / _BLIND_DOUBLING_S), 16)
            self._blind_allowance = min(FIRST_ALLOWANCE * 2**doublings, self._most_before_any_answer)

    def _learn_from_cohort(self, now: float, latency: Latency) -> None:
        drain_s = self._cohort.drain_s() if self._is_wary else None
        was_load_raised = self._is_ramping or (self._is_probing and self._was_last_probe_up)
        if self._last_latency is None:
            self._base.assume(min(latency.seconds, drain_s or math.inf))
        elif was_load_raised and drain_s is None and self._base.rise_if_flat(now, self._last_latency, latency):
            self._is_ramping = True
        else:
            self._base.fall_towards(latency)
        if self._shows_queue(latency):
            self._is_ramping = False
        self._last_latency = latency

    def _shows_queue(self, latency: Latency) -> bool:
        return latency.seconds > _QUEUE_LATENCY_RATIO * self._base_s

    def _begin_cohort(self, now: float, latency: Latency, may_grow: bool) -> None:
        self._cohort = Cohort(min(max(_SMALLEST_COHORT, int(self.value / 4)), _LARGEST_COHORT))
        if self._is_probing or self._next_probe_at == math.inf:
            self._is_probing = False
            self._next_probe_at = now + max(_SHORTEST_PROBE_INTERVAL_S, _PROBE_INTERVAL_BASES * self._base_s)
        elif now >= self._next_probe_at and may_grow and self._shows_queue(latency):
            self._is_probing = True
            is_base_in_doubt = latency.seconds > _RAMP_GAIN * self._base_s
            self._was_last_probe_up = is_base_in_doubt or not self._was_last_probe_up
            self.value *= _PROBE_UP if self._was_last_probe_up else _PROBE_DOWN
