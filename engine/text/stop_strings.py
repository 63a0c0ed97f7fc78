"""Finds stop strings in a stream of text, even where one is split between tokens.

Special tokens may be skipped in the text. A stop string sees those of them that it contains, and passes over the rest.
"""

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from engine.text.markers import begins_any, start_of_unfinished

_MAX_SKIPPED_TOKENS = 64  # A model may repeat a special token without end, and each is searched again.


class _SkippedToken(NamedTuple):
    offset: int
    """How many characters of the held text come before it."""
    text: str


@lru_cache(maxsize=256)
def _first_characters(stop_strings: tuple[str, ...]) -> frozenset[str]:
    return frozenset(stop[0] for stop in stop_strings)


@lru_cache(maxsize=256)
def _in_order(stop_strings: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(sorted(stop_strings))


class StopFilter:
    """Passes text on up to the first stop string, and holds back an ending that may yet become one."""

    __slots__ = ("_first_characters", "_skipped", "_stop_strings", "held", "includes_stop", "stopped")

    def __init__(self, stop_strings: tuple[str, ...], includes_stop: bool = False) -> None:
        self._stop_strings = _in_order(stop_strings)
        self._first_characters = _first_characters(stop_strings)
        self._skipped: tuple[_SkippedToken, ...] = ()
        self.includes_stop = includes_stop
        """Whether the stop string or stop token that ends a choice is part of its text."""
        self.held = ""
        """The text that is held back."""
        self.stopped = False

    def add(self, text: str, skipped: str = "") -> str:
        """Take the next token's text, and return the text that has become safe to show.

        `skipped` is a special token that follows the text. It can be part of a stop string, but is never shown.
        """
        if skipped and any(skipped in stop for stop in self._stop_strings):
            token = _SkippedToken(len(self.held) + len(text), skipped)
            self._skipped = (*self._skipped, token)[-_MAX_SKIPPED_TOKENS:]
        if self._skipped:
            return self._search_with_skipped_tokens(self.held + text)
        if not self.held and self._first_characters.isdisjoint(text):
            return text
        text = self.held + text
        self.held = ""
        matches = [(text.find(stop), text.find(stop) + len(stop)) for stop in self._stop_strings if stop in text]
        if matches:
            return self._stop(text, matches)
        for start, character in enumerate(text):
            if character in self._first_characters and begins_any(text[start:], self._stop_strings):
                self.held = text[start:]
                return text[:start]
        return text

    def _stop(self, text: str, matches: list[tuple[int, int]]) -> str:
        """Cut the text at the first match. Each is given by its start and its end."""
        self.stopped = True
        self.held = ""
        start, end = min(matches)
        return text[:end] if self.includes_stop else text[:start]

    def _search_with_skipped_tokens(self, text: str) -> str:
        matches = []
        unfinished_starts = []
        for visible_tokens, stops in self._stops_by_visible_tokens().items():
            seen, offsets = self._with_tokens(text, visible_tokens)
            for stop in stops:
                if (start := seen.find(stop)) >= 0:
                    matches.append((offsets[start], offsets[start + len(stop)]))
            start = start_of_unfinished(seen, stops)
            if start < len(seen):
                unfinished_starts.append(offsets[start])
        if matches:
            return self._stop(text, matches)
        safe = min(unfinished_starts, default=len(text))
        still_needed = [token for token in self._skipped if unfinished_starts and token.offset >= safe]
        self._skipped = tuple(_SkippedToken(token.offset - safe, token.text) for token in still_needed)
        self.held = text[safe:]
        return text[:safe]

    def _stops_by_visible_tokens(self) -> dict[frozenset[str], list[str]]:
        """Stop strings that contain the same skipped tokens see the same text, so they are searched for together."""
        token_texts = {token.text for token in self._skipped}
        groups = defaultdict(list)
        for stop in self._stop_strings:
            groups[frozenset(text for text in token_texts if text in stop)].append(stop)
        return groups

    def _with_tokens(self, text: str, visible_tokens: frozenset[str]) -> tuple[str, list[int]]:
        """The text with some of the skipped tokens, and the text's offset at each place in it."""
        seen = text
        offsets = list(range(len(text) + 1))
        for offset, token_text in reversed(self._skipped):
            if token_text in visible_tokens:
                seen = seen[:offset] + token_text + seen[offset:]
                offsets[offset:offset] = [offset] * len(token_text)
        return seen, offsets


class MinTokensStopFilter(StopFilter):
    """A stop filter that ignores the text of the first `min_tokens` tokens."""

    def __init__(self, stop_strings: tuple[str, ...], includes_stop: bool, min_tokens: int) -> None:
        super().__init__(stop_strings, includes_stop)
        self._tokens_to_ignore = min_tokens

    def add(self, text: str, skipped: str = "") -> str:
        if self._tokens_to_ignore:
            self._tokens_to_ignore -= 1
            return text
        return super().add(text, skipped)
