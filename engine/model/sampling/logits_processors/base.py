"""What a piece is given, and what it does."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from engine.core.messages import Note
from engine.core.step import ProcessedSlot

Notes = Callable[[], list[Note]]
"""Waits for the device."""


@dataclass(frozen=True, slots=True)
class Rows:
    """The samples that a piece acts on, with an entry for each in every field."""

    places: np.ndarray
    """In the logits."""
    index: Tensor
    """The same, on the device."""
    seats: list[ProcessedSlot]
    lengths: np.ndarray
    """The sequences' tokens before the one that is being sampled."""


class LogitsProcessor:
    """After a lack of memory, `shape` and `observe` are called again for the same tokens."""

    def admit(self, seat: ProcessedSlot) -> bool:
        """Return whether the sequence uses this piece."""
        raise NotImplementedError

    def shape(self, logits: Tensor, rows: Rows) -> None:
        """Change the rows' float32 logits in place."""

    def observe(self, logits: Tensor, tokens: Tensor, rows: Rows) -> Notes | None:
        """`tokens` were sampled for the rows, from logits that every piece has shaped."""
        return None
