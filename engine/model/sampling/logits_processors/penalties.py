"""The repetition penalty, over prompt and output, and the presence and frequency penalties, over the output."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine.core.step import ProcessedSlot
from engine.model.sampling.logits_processors.base import LogitsProcessor, Rows
from engine.model.transfer import upload


class Penalties(LogitsProcessor):
    """The sequences' tokens stay on the device, so a step never waits for the last one's to reach the host."""

    def __init__(self, slots: int, device: torch.device) -> None:
        self._device = device
        self._history = torch.zeros(slots, 0, dtype=torch.int32, device=device)  # widened on demand

    def admit(self, seat: ProcessedSlot) -> bool:
        if _amounts(seat) == (1, 0, 0):
            return False
        if (missing := len(seat.spec.prompt) + seat.spec.max_tokens - self._history.shape[1]) > 0:
            self._history = functional.pad(self._history, (0, missing))
        self._history[seat.slot, : len(seat.tokens)] = upload(np.array(seat.tokens, np.int32), self._device)
        return True

    def shape(self, logits: Tensor, rows: Rows) -> None:
        counts = np.array(
            [
                [(s.slot, s.logits_options.output_from or len(s.spec.prompt), n)]
                for s, n in zip(rows.seats, rows.lengths, strict=True)
            ]
        )
        amounts = np.array([[_amounts(seat)] for seat in rows.seats], np.float32)
        slots, outputs_from, lengths = upload(counts, self._device).unbind(-1)  # each [R, 1]
        repetition, presence, frequency = upload(amounts, self._device).unbind(-1)
        columns = torch.arange(int(rows.lengths.max()), device=self._device)
        row_starts = rows.index[:, None] * logits.shape[1]
        flat = logits.view(-1)

        def places(first: Tensor | int) -> Tensor:
            """In `flat`, of the tokens from `first` on. The last pads a short row, and is only written again."""
            return row_starts + self._history[slots, torch.minimum(first + columns, lengths - 1)]

        seen = places(0)
        flat[seen] = torch.where(flat[seen] < 0, flat[seen] * repetition, flat[seen] / repetition)
        made = places(outputs_from)
        flat[made] -= presence * (lengths > outputs_from)
        flat.index_add_(0, made.flatten(), (-frequency * (outputs_from + columns < lengths)).flatten())

    def observe(self, logits: Tensor, tokens: Tensor, rows: Rows) -> None:
        slots, lengths = upload(np.array([[seat.slot for seat in rows.seats], rows.lengths]), self._device).unbind()
        self._history[slots, lengths] = tokens.int()


def _amounts(seat: ProcessedSlot) -> tuple[float, float, float]:
    return (
        seat.logits_options.repetition_penalty,
        seat.logits_options.presence_penalty,
        seat.logits_options.frequency_penalty,
    )
