"""Stop strings in a stream of text."""

from functools import lru_cache


@lru_cache(maxsize=256)
def _first_characters(stops: tuple[str, ...]) -> frozenset[str]:
    return frozenset(stop[0] for stop in stops)


class StopFilter:
    """Passes text on, but holds back an ending that may yet become a stop string."""

    __slots__ = ("_first_characters", "_stops", "held", "includes", "stopped")

    def __init__(self, stops: tuple[str, ...], includes: bool = False) -> None:
        self._stops, self._first_characters = stops, _first_characters(stops)
        self.includes = includes
        """Whether what ends a choice is part of its text."""
        self.held = ""
        self.stopped = False

    def add(self, text: str) -> str:
        """Return the text that is now safe to show."""
        if not self.held and self._first_characters.isdisjoint(text):
            return text
        text = self.held + text
        if matches := [(place, len(stop)) for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.stopped, self.held = True, ""
            place, length = min(matches)
            return text[: place + length * self.includes]
        for place, character in enumerate(text):
            if character in self._first_characters and any(stop.startswith(text[place:]) for stop in self._stops):
                self.held = text[place:]
                return text[:place]
        self.held = ""
        return text


class LateStopFilter(StopFilter):
    """Looks for nothing in the text of the first tokens."""

    def __init__(self, stops: tuple[str, ...], includes: bool, tokens: int) -> None:
        super().__init__(stops, includes)
        self._left = tokens

    def add(self, text: str) -> str:
        self._left -= 1
        return text if self._left >= 0 else super().add(text)
