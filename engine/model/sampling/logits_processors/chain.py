"""Runs the pieces over the samples that use any."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from engine.core.step import ProcessedSlot, Step
from engine.model.sampling.logits_processors.base import LogitsProcessor, Notes, Rows
from engine.model.transfer import upload


class ProcessorChain:
    def __init__(self, pieces: Sequence[LogitsProcessor], slots: int) -> None:
        self._pieces = pieces
        self._seats: dict[int, ProcessedSlot] = {}
        self._uses = np.zeros((slots, len(pieces)), bool)

    def admit(self, step: Step) -> None:
        for slot in step.released:
            if self._seats.pop(slot, None):
                self._uses[slot] = False
        for seat in step.steered:
            self._seats[seat.slot] = seat
            self._uses[seat.slot] = [piece.admit(seat) for piece in self._pieces]

    def steered(self, slots: np.ndarray) -> np.ndarray | None:
        """Which of the slots use a piece, or None if none does."""
        return found if self._seats and (found := self._uses[slots].any(1)).any() else None

    def draw(
        self, logits: Tensor, slots: np.ndarray, lengths: np.ndarray, choose: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, list[Notes]]:
        """`logits` has a float32 row for each slot, and is changed."""
        work = []
        for piece, uses in zip(self._pieces, self._uses[slots].T, strict=True):
            if len(places := np.flatnonzero(uses)):
                seats = [self._seats[slot] for slot in slots[places]]
                work.append((piece, Rows(places, upload(places, logits.device), seats, lengths[places])))
        for piece, rows in work:
            piece.shape(logits, rows)
        tokens = choose(logits)
        return tokens, [notes for piece, rows in work if (notes := piece.observe(logits, tokens[rows.index], rows))]
