"""The interface of a logits processor, and the description of the rows that it works on."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from engine.core.messages import Note
from engine.core.step import LogitsProcessorSlot

PendingNotes = Callable[[], list[Note]]
"""Waits for the device, and then returns what a step yields beside its tokens, such as log-probabilities."""


@dataclass(frozen=True, slots=True)
class Rows:
    """The rows of the logits whose sequences use one logits processor. Every field has an entry for each row."""

    host_index: np.ndarray
    """The rows' numbers in the logits."""
    index: Tensor
    """The same numbers, on the device."""
    sequences: list[LogitsProcessorSlot]
    lengths: np.ndarray
    """How many tokens each sequence has before the one that is being sampled."""


class LogitsProcessor:
    """Changes logits before sampling, or reads the result after it.

    If a step runs out of memory, `apply` and `observe` are called again for the same tokens.
    """

    def admit(self, sequence: LogitsProcessorSlot) -> bool:
        """Prepare for a sequence that has just been given a slot, and return whether it uses this processor."""
        raise NotImplementedError

    def apply(self, logits: Tensor, rows: Rows) -> None:
        """Change the rows' float32 logits in place."""

    def observe(self, logits: Tensor, tokens: Tensor, rows: Rows) -> PendingNotes | None:
        """Look at the token that was sampled for each of the rows, after every processor was applied to `logits`."""
        return None
