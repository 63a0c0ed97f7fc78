"""`StallWatch`, which finds the requests on which a server has been silent for too long."""

from collections.abc import Callable
from dataclasses import dataclass

from worker.backends.remote.client.flight import Flight


@dataclass(slots=True)
class Watched:
    flight: Flight
    timeout_s: float
    cut: Callable[[], None]
    heard_at: float
    """When its last event came. Comments do not count, since a proxy may send them for a server that hangs."""


class StallWatch:
    """A server serves requests in the order of their arrival, so a silent one may only be waiting for its turn.

    Its time therefore runs only while all the requests that were sent before it are silent too.
    """

    def __init__(self) -> None:
        self._watched: list[Watched] = []

    def watch(self, flight: Flight, timeout_s: float, cut: Callable[[], None]) -> Watched:
        watched = Watched(flight, timeout_s, cut, heard_at=flight.sent_at)
        self._watched.append(watched)
        return watched

    def cut_stalled(self, now: float) -> None:
        still_watched = []
        earlier_heard_at = 0.0
        for watched in self._watched:
            earlier_heard_at = max(earlier_heard_at, watched.heard_at)
            watched.heard_at = earlier_heard_at
            if watched.flight.has_ended:
                continue
            if now - watched.heard_at >= watched.timeout_s:
                watched.cut()
            else:
                still_watched.append(watched)
        self._watched = still_watched
