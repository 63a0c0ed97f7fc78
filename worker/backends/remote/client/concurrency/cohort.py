"""`Cohort`, a sample of requests that measures the time to the first token at one load."""

from statistics import correlation, fmean, linear_regression
from typing import NamedTuple

from worker.backends.remote.client.flight import Flight

_ENOUGH_ANSWERED = 0.9
"""A cohort does not wait for its slowest requests, which may hang."""
_IN_ORDER_CORRELATION = 0.7
_SHORTEST_DRAIN_S = 0.5


class Latency(NamedTuple):
    seconds: float
    """The mean time to the first token."""
    load: float
    """The mean number of silent requests when one was sent."""


class Cohort:
    """Its members are chosen when they are sent. To sample answers as they arrive would favour the quick ones."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._loads: dict[Flight, int] = {}

    @property
    def is_complete(self) -> bool:
        answered = sum(flight.first_token_at is not None for flight in self._loads)
        return answered >= _ENOUGH_ANSWERED * self._size

    def offer(self, flight: Flight, load: int) -> None:
        if len(self._loads) < self._size:
            self._loads[flight] = load

    def measure(self, now: float) -> Latency | None:
        """A request that is still silent counts with its time so far. One that has failed is replaced."""
        for flight in list(self._loads):
            if flight.has_ended and flight.first_token_at is None:
                del self._loads[flight]
        if not self._loads:
            return None
        seconds = fmean((flight.first_token_at or now) - flight.sent_at for flight in self._loads)
        return Latency(max(seconds, 1e-6), fmean(self._loads.values()))

    def drain_s(self) -> float | None:
        """How long the server took to work through the cohort, if that was a burst which it answered slowly, in order.

        That is the mark of a queue. Unlike the latency, this time does not depend on what was in the queue before.
        """
        loads = []
        latencies = []
        for flight, load in self._loads.items():
            if flight.first_token_at is not None:
                loads.append(load)
                latencies.append(flight.first_token_at - flight.sent_at)
        if len(set(loads)) < self._size / 2 or len(set(latencies)) == 1:
            return None
        drain_s = linear_regression(loads, latencies).slope * self._size
        if drain_s < _SHORTEST_DRAIN_S or correlation(loads, latencies) < _IN_ORDER_CORRELATION:
            return None
        return drain_s
