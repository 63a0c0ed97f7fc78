"""Stop strings in a stream of text."""


class StopFilter:
    """Passes text on, but holds back an ending that may yet become a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._longest = max(map(len, stops), default=0)
        self._first_characters = {stop[0] for stop in stops}
        self.held = ""
        self.stopped = False

    def add(self, text: str) -> str:
        """Return the text that is now safe to show."""
        if not self._stops:
            return text
        text = self.held + text
        if matches := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.stopped, self.held = True, ""
            return text[: min(matches)]
        safe = next(
            (
                place
                for place in range(max(0, len(text) - self._longest + 1), len(text))
                if text[place] in self._first_characters and any(stop.startswith(text[place:]) for stop in self._stops)
            ),
            len(text),
        )
        self.held = text[safe:]
        return text[:safe]
