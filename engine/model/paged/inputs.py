"""A pass's inputs in one buffer, which keeps its address and is filled by one copy."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
import torch
from torch import Tensor

from engine.config import BLOCK_TOKENS
from engine.core.step import Step
from engine.kernels.inputs import PADDING, SPAN_TOKENS, AttentionMetadata, SpanList, Spans
from engine.model.paged.prefixes import SharedPrefixes
from engine.model.paged.spans import plan_spans
from engine.model.transfer import staging, upload

CARRIED = -1
"""The id of the token that was last sampled for a slot, which only the device knows yet."""
_ALIGNMENT = 4  # int32s. Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.
_SPAN_LISTS = ("singles", "runs", "prefixes")


@dataclass(frozen=True, slots=True)
class Tokens:
    """Packed tokens on the host, with an entry for each in every array."""

    ids: np.ndarray
    slots: np.ndarray
    positions: np.ndarray

    @classmethod
    def of(cls, step: Step) -> Self:
        carried = cls(
            np.full(len(step.carried_slots), CARRIED), integers(step.carried_slots), integers(step.carried_starts)
        )
        if not step.slots:
            return carried
        lengths = integers(step.lengths)
        shifts = np.repeat(integers(step.starts) - (lengths.cumsum() - lengths), lengths)
        return cls(
            np.concatenate([integers(step.token_ids), carried.ids]),
            np.concatenate([np.repeat(integers(step.slots), lengths), carried.slots]),
            np.concatenate([shifts + np.arange(len(shifts)), carried.positions]),
        )

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice) -> "Tokens":
        return Tokens(self.ids[part], self.slots[part], self.positions[part])


def integers(values: tuple[int, ...]) -> np.ndarray:
    """None may be negative. Going through an `array` is faster than `np.fromiter`."""
    return np.frombuffer(array("Q", values), np.int64)


@dataclass(frozen=True, slots=True)
class Inputs:
    token_ids: Tensor
    token_slots: Tensor
    batch: AttentionMetadata


class InputBuffer:
    """`size` is a pass's tokens with their padding. A padding token is in no sequence and has no place in the cache."""

    def __init__(self, slots: int, table_blocks: int, most_tokens: int, with_spans: bool, device: torch.device) -> None:
        self._slots, self._with_spans, self._device = slots, with_spans, device
        self._layout = lru_cache(maxsize=256)(self._lay_out)
        self._host_table = np.zeros((slots, table_blocks), np.int32)
        self._prefixes = SharedPrefixes(self._host_table)
        self._table = torch.zeros(slots, table_blocks, dtype=torch.int32, device=device)
        self._buffer = torch.zeros(self._layout(most_tokens)[1], dtype=torch.int32, device=device)

    def set_block_tables(self, tables: Sequence[tuple[int, Sequence[int]]]) -> None:
        """Each is a slot with a new sequence, and that sequence's blocks."""
        for slot, blocks in tables:
            self._host_table[slot, : len(blocks)] = blocks
        slots = np.array([slot for slot, _ in tables])
        width = max(len(blocks) for _, blocks in tables)
        self._table[upload(slots, self._device), :width] = upload(self._host_table[slots, :width], self._device)
        self._prefixes.forget(slots)

    def add_blocks(self, new_blocks: tuple[int, ...]) -> None:
        changes = integers(new_blocks).reshape(-1, 3).T
        self._host_table[changes[0], changes[1]] = changes[2]
        slots, places, blocks = upload(changes, self._device).unbind()
        self._table[slots, places] = blocks.int()

    def fill(self, tokens: Tokens, size: int) -> None:
        edges = np.ones(len(tokens) + 1, bool)
        edges[1:-1] = tokens.slots[1:] != tokens.slots[:-1]
        query_starts = np.flatnonzero(edges)
        slots = tokens.slots[query_starts[:-1]]
        place, offset = np.divmod(tokens.positions, BLOCK_TOKENS)
        columns = {
            "token_ids": tokens.ids,
            "token_slots": tokens.slots,
            "positions": tokens.positions,
            "slot_mapping": self._host_table[tokens.slots, place] * BLOCK_TOKENS + offset,
            "query_starts": query_starts,
            "slots": slots,
        }
        if self._with_spans:
            plan = plan_spans(query_starts, slots, tokens.positions, self._prefixes)
            columns["order"] = plan.order
            for name in _SPAN_LISTS:
                table = getattr(plan, name)
                columns |= {name: table.ravel(), f"{name}_count": np.array([len(table)])}
        layout, length = self._layout(size)
        staged = staging(length, torch.int32, self._device)
        host = staged.numpy()
        host[:] = 0
        host[layout["slot_mapping"]], host[layout["query_starts"]] = PADDING, len(tokens)
        for name, values in columns.items():
            host[layout[name]][: len(values)] = values
        self._buffer[:length].copy_(staged, non_blocking=self._device.type == "cuda")

    def views(self, size: int) -> Inputs:
        view = {name: self._buffer[part] for name, part in self._layout(size)[0].items()}
        spans = None
        if self._with_spans:
            lists = (SpanList(view[name].view(-1, 4), view[f"{name}_count"]) for name in _SPAN_LISTS)
            spans = Spans(view["order"], *lists)
        batch = AttentionMetadata(
            view["positions"], view["slot_mapping"], view["query_starts"], view["slots"], self._table, spans
        )
        return Inputs(view["token_ids"], view["token_slots"], batch)

    def _lay_out(self, size: int) -> tuple[dict[str, slice], int]:
        sequences = min(size, self._slots)
        lengths = dict.fromkeys(("token_ids", "token_slots", "positions", "slot_mapping"), size)
        lengths |= {"query_starts": sequences + 1, "slots": sequences}
        if self._with_spans:
            lengths |= {"order": size, "singles": 4 * sequences, "prefixes": 4 * sequences}
            lengths |= {"runs": 4 * (sequences + size // SPAN_TOKENS)} | {f"{name}_count": 1 for name in _SPAN_LISTS}
        layout, end = {}, 0
        for name, length in lengths.items():
            layout[name] = slice(end, end + length)
            end += -(-length // _ALIGNMENT) * _ALIGNMENT
        return layout, end
