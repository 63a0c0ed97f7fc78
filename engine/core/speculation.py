"""Guessing a sequence's next tokens from an earlier place where its last few stood.

A step computes the guesses as if they were known, and samples after each. A sample counts only if every guess
before it was right. Sampling's noise depends on the position alone, so the output is what it would have been.
"""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from engine.config import BLOCK_TOKENS
from engine.core.sequence import Sequence

_MATCH_LENGTHS = (8, 5, 3, 2)
_MOST_GUESSES = 8
_LOOK_BACK = 8192  # tokens
_MEMORY = 0.97


@dataclass(frozen=True, slots=True)
class _Guess:
    matched: int
    tokens: "array[int]"


class Speculator:
    """A step of n rows takes about n + `free_rows`, so a guess pays if its chance is above n / (n + `free_rows`).

    The first token after a match is always compared with the outcome, computed or not, so the chances stay known.
    """

    def __init__(self, free_rows: int) -> None:
        self._free_rows = free_rows
        self._chances = [0.5] * (_MATCH_LENGTHS[0] + 1)  # by the length of the match
        self._guesses: dict[Sequence, _Guess] = {}
        self.tried = self.confirmed = 0

    def needs_tokens(self, sequences: int) -> bool:
        """Whether the next step should wait until the last one's tokens have reached the host."""
        return bool(self._guesses) or self._is_thin(sequences)

    def guess(self, sequence: Sequence, sequences: int, room: int) -> "array[int]":
        """The tokens worth computing after the sequence's last. They stay within the blocks that it has."""
        tokens = sequence.tokens
        if not self._is_thin(sequences) or sequence.job.spec.logits_options or not (found := _find(tokens)):
            return tokens[:0]
        matched, start = found
        end = min(sequence.max_length - 1, len(sequence.blocks) * BLOCK_TOKENS)
        most, count, chance = min(_MOST_GUESSES, room, end - len(tokens), len(tokens) - start), 0, 1.0
        while count < most:
            chance *= self._chances[min(matched + count, _MATCH_LENGTHS[0])]
            if chance <= sequences / (sequences + self._free_rows):
                break
            count += 1
        self._guesses[sequence] = _Guess(matched, tokens[start : start + count + 1])
        self.tried += count
        return tokens[start : start + count]

    def confirm(self, drawn: Iterable[tuple[Sequence, int]]) -> Iterable[tuple[Sequence, int]]:
        """Leave out the samples that follow a wrong guess."""
        guesses, self._guesses = self._guesses, {}
        return self._sift(drawn, guesses) if guesses else drawn

    def _sift(
        self, drawn: Iterable[tuple[Sequence, int]], guesses: dict[Sequence, _Guess]
    ) -> Iterator[tuple[Sequence, int]]:
        right: dict[Sequence, int | None] = {}  # its guesses so far, or None after a wrong one
        for sequence, token in drawn:
            if (place := right.get(sequence, 0)) is None or sequence.finished:
                continue
            if place:
                sequence.computed += 1
                sequence.pending += 1
                self.confirmed += 1
            if (guess := guesses.get(sequence)) and place < len(guess.tokens):
                length, hit = min(guess.matched + place, _MATCH_LENGTHS[0]), token == guess.tokens[place]
                self._chances[length] += (1 - _MEMORY) * (hit - self._chances[length])
                right[sequence] = place + 1 if hit else None
            yield sequence, token

    def _is_thin(self, sequences: int) -> bool:
        return 0 < sequences <= 4 * self._free_rows


def _find(tokens: "array[int]") -> tuple[int, int] | None:
    """The length of the longest ending that stands earlier too, and where it goes on there."""
    first, size = max(0, len(tokens) - _LOOK_BACK), tokens.itemsize
    text = tokens[first:].tobytes()
    for length in _MATCH_LENGTHS:
        place = text.rfind(text[-length * size :], 0, len(text) - size)
        if place >= 0 and not place % size:
            return length, first + place // size + length
    return None
