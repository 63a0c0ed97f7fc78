"""Stop strings in a stream of text."""

from functools import lru_cache


@lru_cache(maxsize=256)
def _first_characters(stops: tuple[str, ...]) -> frozenset[str]:
    return frozenset(stop[0] for stop in stops)


class StopFilter:
    """Passes text on, but holds back an ending that may yet become a stop string."""

    __slots__ = ("_first_characters", "_stops", "held", "stopped")

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops, self._first_characters = stops, _first_characters(stops)
        self.held = ""
        self.stopped = False

    def add(self, text: str) -> str:
        """Return the text that is now safe to show."""
        if not self.held and self._first_characters.isdisjoint(text):
            return text
        text = self.held + text
        if matches := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.stopped, self.held = True, ""
            return text[: min(matches)]
        for place, character in enumerate(text):
            if character in self._first_characters and any(stop.startswith(text[place:]) for stop in self._stops):
                self.held = text[place:]
                return text[:place]
        self.held = ""
        return text
