"""Finds stop strings in a stream of text, even where one is split between tokens."""

from functools import lru_cache


@lru_cache(maxsize=256)
def _first_characters(stop_strings: tuple[str, ...]) -> frozenset[str]:
    return frozenset(stop[0] for stop in stop_strings)


class StopFilter:
    """Passes text on up to the first stop string, and holds back an ending that may yet become one."""

    __slots__ = ("_first_characters", "_stop_strings", "held", "includes_stop", "stopped")

    def __init__(self, stop_strings: tuple[str, ...], includes_stop: bool = False) -> None:
        self._stop_strings = stop_strings
        self._first_characters = _first_characters(stop_strings)
        self.includes_stop = includes_stop
        """Whether the stop string or stop token that ends a choice is part of its text."""
        self.held = ""
        """The text that is held back."""
        self.stopped = False

    def add(self, text: str) -> str:
        """Take the next token's text, and return the text that has become safe to show."""
        if not self.held and self._first_characters.isdisjoint(text):
            return text
        text = self.held + text
        self.held = ""
        matches = [(text.find(stop), len(stop)) for stop in self._stop_strings if stop in text]
        if matches:
            self.stopped = True
            start, length = min(matches)
            end = start + length if self.includes_stop else start
            return text[:end]
        for start, character in enumerate(text):
            if character in self._first_characters and self._may_become_stop_string(text[start:]):
                self.held = text[start:]
                return text[:start]
        return text

    def _may_become_stop_string(self, ending: str) -> bool:
        return any(stop.startswith(ending) for stop in self._stop_strings)


class MinTokensStopFilter(StopFilter):
    """A stop filter that ignores the text of the first `min_tokens` tokens."""

    def __init__(self, stop_strings: tuple[str, ...], includes_stop: bool, min_tokens: int) -> None:
        super().__init__(stop_strings, includes_stop)
        self._tokens_to_ignore = min_tokens

    def add(self, text: str) -> str:
        if self._tokens_to_ignore:
            self._tokens_to_ignore -= 1
            return text
        return super().add(text)
