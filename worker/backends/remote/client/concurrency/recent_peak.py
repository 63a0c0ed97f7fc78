"""`RecentPeak`, the highest value that a count has had lately."""


class RecentPeak:
    """It remembers a value for at least one period, and for at most two."""

    def __init__(self) -> None:
        self._current = 0
        self._previous = 0
        self._period_began_at = 0.0

    @property
    def value(self) -> int:
        return max(self._current, self._previous)

    def note(self, count: int) -> None:
        self._current = max(self._current, count)

    def age(self, now: float, period_s: float) -> None:
        if now - self._period_began_at >= period_s:
            self._period_began_at = now
            self._previous = self._current
            self._current = 0
