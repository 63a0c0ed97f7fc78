"""Applies the logits processors, in order, to the rows that use them."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from engine.core.step import LogitsProcessorSlot, Step
from engine.model.sampling.logits_processors.base import LogitsProcessor, PendingNotes, Rows
from engine.model.transfer import upload


class ProcessorChain:
    """Remembers which slots use which logits processors, so that the other slots pay nothing for them."""

    def __init__(self, processors: Sequence[LogitsProcessor], slots: int) -> None:
        self._processors = processors
        self._sequences_by_slot: dict[int, LogitsProcessorSlot] = {}
        self._slot_uses_processor = np.zeros((slots, len(processors)), bool)

    def admit(self, step: Step) -> None:
        """Forget the sequences that have left their slots, and show the new ones to every processor."""
        for slot in step.released:
            if slot in self._sequences_by_slot:
                del self._sequences_by_slot[slot]
                self._slot_uses_processor[slot] = False
        for sequence in step.with_logits_processors:
            self._sequences_by_slot[sequence.slot] = sequence
            self._slot_uses_processor[sequence.slot] = [processor.admit(sequence) for processor in self._processors]

    def used_by(self, slots: np.ndarray) -> np.ndarray | None:
        """Return whether each of the slots uses any processor, or None if none of them does."""
        if not self._sequences_by_slot:
            return None
        uses_any = np.asarray(self._slot_uses_processor[slots].any(axis=1))
        return uses_any if uses_any.any() else None

    def sample(
        self, logits: Tensor, slots: np.ndarray, lengths: np.ndarray, choose_tokens: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, list[PendingNotes]]:
        """Apply the processors, choose the tokens, and let the processors observe them.

        `logits` has a float32 row for each of the slots, and is changed in place.
        """
        active: list[tuple[LogitsProcessor, Rows]] = []
        for processor, is_used in zip(self._processors, self._slot_uses_processor[slots].T, strict=True):
            index = np.flatnonzero(is_used)
            if len(index):
                sequences = [self._sequences_by_slot[slot] for slot in slots[index]]
                rows = Rows(index, upload(index, logits.device), sequences, lengths[index])
                active.append((processor, rows))
        for processor, rows in active:
            processor.apply(logits, rows)
        tokens = choose_tokens(logits)
        pending_notes = []
        for processor, rows in active:
            notes = processor.observe(logits, tokens[rows.index], rows)
            if notes:
                pending_notes.append(notes)
        return tokens, pending_notes
