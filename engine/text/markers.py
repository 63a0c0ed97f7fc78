"""Finds markers, such as `</think>`, in a stream of text, even where one is split between tokens."""

import re
from bisect import bisect_left
from collections.abc import Sequence


class MarkerFinder:
    """Cuts text into markers and the text between them."""

    def __init__(self, markers: tuple[str, ...], may_be_split: bool = True) -> None:
        """Without `may_be_split`, a marker counts only if one token holds all of it."""
        self._markers = markers
        self._first_characters = frozenset(marker[0] for marker in markers)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, markers))})")
        self._may_be_split = may_be_split
        self.held = ""
        """An ending of the text that may yet become a marker."""

    def split(self, text: str) -> list[str]:
        """Take more text, and return the pieces that it completes. Each is a marker, or has none in it."""
        if not self.held and self._first_characters.isdisjoint(text):
            return [text]
        *pieces, ending = self._pattern.split(self.release() + text)
        start = start_of_unfinished(ending, self._markers) if self._may_be_split else len(ending)
        self.held = ending[start:]
        return [piece for piece in (*pieces, ending[:start]) if piece]

    def release(self) -> str:
        """Give up the text that is held back."""
        held = self.held
        self.held = ""
        return held


def start_of_unfinished(text: str, words: Sequence[str]) -> int:
    """Where the longest ending of the text starts that may yet become one of the words. With none, the text's end."""
    earliest = max(len(text) - max(map(len, words)), 0)
    sorted_words = sorted(words)
    for start in range(earliest, len(text)):
        if begins_any(text[start:], sorted_words):
            return start
    return len(text)


def begins_any(beginning: str, sorted_words: Sequence[str]) -> bool:
    """Whether one of the words has this beginning. If so, it is the first word that does not sort before it."""
    index = bisect_left(sorted_words, beginning)
    return index < len(sorted_words) and sorted_words[index].startswith(beginning)
