"""`OverloadLimit`, the limit of requests in flight after a server has answered 429 or 503."""

import math

from worker.backends.remote.client.flight import Flight

_SHORTEST_CALM_S = 2.0
_LONGEST_CALM_S = 60
_CALM_PER_RETRY_AFTER = 10
"""Each try at a higher limit may cost a Retry-After, so such tries are this many times as far apart."""


class OverloadLimit:
    """It falls to the number of requests that the server has kept, and then rises by one with each first token.

    It passes the level at which the overload began only after a time of calm.
    """

    def __init__(self) -> None:
        self.value = math.inf
        self._level_before = math.inf
        self._overloaded_at = -math.inf
        self._calm_s = _SHORTEST_CALM_S
        self._is_overloaded = False
        self._has_kept_none = False

    def note_overload(self, now: float, still_in_flight: int, retry_after_s: float) -> None:
        if not self._is_overloaded and still_in_flight:
            self._level_before = still_in_flight
        self._is_overloaded = True
        self._has_kept_none = not still_in_flight
        self._overloaded_at = now
        self._calm_s = min(max(_SHORTEST_CALM_S, _CALM_PER_RETRY_AFTER * retry_after_s), _LONGEST_CALM_S)
        self.value = max(1, min(self.value, still_in_flight))

    def note_first_token(self, now: float, flight: Flight) -> None:
        if flight.sent_at < self._overloaded_at:
            return
        self._is_overloaded = False
        if self._has_kept_none:
            # The server refused even a single request, so their number was not the whole cause.
            self._has_kept_none = False
            self.value = max(self.value, self._level_before / 2)
        if self.value + 1 <= self._level_before or now - self._overloaded_at >= self._calm_s:
            self.value += 1
