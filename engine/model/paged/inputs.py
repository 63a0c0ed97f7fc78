"""Prepares a forward pass's inputs in one device buffer, which keeps its address and is filled by a single copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from engine.config import BLOCK_TOKENS
from engine.core.step import Step
from engine.kernels.inputs import PADDING, SPAN_TOKENS, AttentionMetadata, SpanList, Spans
from engine.model.paged.prefixes import SharedPrefixes
from engine.model.paged.spans import SPAN_COLUMNS, plan_spans
from engine.model.transfer import int64_array, staging_buffer, upload

CARRIED = -1
"""Stands for the id of the token that was last sampled for a slot, which only the device knows so far."""

_ALIGNMENT = 4  # This counts int32s. Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
_SPAN_LISTS = ("singles", "runs", "prefixes")


@dataclass(frozen=True, slots=True)
class Tokens:
    """The tokens of many sequences, packed end to end on the host. Each array has one entry for each token."""

    ids: np.ndarray
    slots: np.ndarray
    positions: np.ndarray

    @classmethod
    def of(cls, step: Step) -> Self:
        """Pack a step's known tokens, followed by the tokens that are carried over from the last step's sampling."""
        carried_ids = np.full(len(step.carried_slots), CARRIED)
        carried_slots = int64_array(step.carried_slots)
        carried_positions = int64_array(step.carried_starts)
        if not step.slots:
            return cls(carried_ids, carried_slots, carried_positions)
        lengths = int64_array(step.lengths)
        first_rows = lengths.cumsum() - lengths
        position_minus_row = np.repeat(int64_array(step.starts) - first_rows, lengths)
        positions = position_minus_row + np.arange(len(position_minus_row))
        slots = np.repeat(int64_array(step.slots), lengths)
        return cls(
            np.concatenate([int64_array(step.token_ids), carried_ids]),
            np.concatenate([slots, carried_slots]),
            np.concatenate([positions, carried_positions]),
        )

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice) -> "Tokens":
        return Tokens(self.ids[part], self.slots[part], self.positions[part])


@dataclass(frozen=True, slots=True)
class Inputs:
    """A forward pass's inputs, as views of the device buffer."""

    token_ids: Tensor
    token_slots: Tensor
    batch: AttentionMetadata


class _Layout(NamedTuple):
    """Where each input lies in the buffer, for one size of pass."""

    fields: dict[str, slice]
    length: int


class InputBuffer:
    """Holds the block table and the next pass's inputs on the device.

    `size` is the number of a pass's tokens including padding. A padding token belongs to no sequence, and has no place
    in the KV cache.
    """

    def __init__(self, slots: int, table_blocks: int, max_tokens: int, with_spans: bool, device: torch.device) -> None:
        self._slots = slots
        self._with_spans = with_spans
        self._device = device
        self._layout = lru_cache(maxsize=256)(self._compute_layout)
        self._host_block_table = np.zeros((slots, table_blocks), np.int32)
        self._block_table = torch.zeros(slots, table_blocks, dtype=torch.int32, device=device)
        self._prefixes = SharedPrefixes(self._host_block_table)
        self._buffer = torch.zeros(self._layout(max_tokens).length, dtype=torch.int32, device=device)

    def set_block_tables(self, tables: Sequence[tuple[int, Sequence[int]]]) -> None:
        """Take the (slot, blocks) of each slot that has a new sequence."""
        for slot, blocks in tables:
            self._host_block_table[slot, : len(blocks)] = blocks
        slots = np.array([slot for slot, _ in tables])
        width = max(len(blocks) for _, blocks in tables)
        rows = upload(self._host_block_table[slots, :width], self._device)
        self._block_table[upload(slots, self._device), :width] = rows
        self._prefixes.forget(slots)

    def add_blocks(self, new_blocks: tuple[int, ...]) -> None:
        """Take the blocks that running sequences have gained, as flattened triples of slot, column and block."""
        changes = int64_array(new_blocks).reshape(-1, 3).T
        slots, columns, blocks = changes
        self._host_block_table[slots, columns] = blocks
        device_slots, device_columns, device_blocks = upload(changes, self._device).unbind()
        self._block_table[device_slots, device_columns] = device_blocks.int()

    def fill(self, tokens: Tokens, size: int) -> None:
        """Start copying the inputs for these tokens, padded to `size`, to the device."""
        values_by_field = self._compute_fields(tokens)
        layout = self._layout(size)
        staged = staging_buffer(layout.length, torch.int32, self._device)
        host = staged.numpy()
        host[:] = 0
        host[layout.fields["slot_mapping"]] = PADDING
        host[layout.fields["query_starts"]] = len(tokens)  # The sequences after the last real one are empty.
        for name, values in values_by_field.items():
            host[layout.fields[name]][: len(values)] = values
        self._buffer[: layout.length].copy_(staged, non_blocking=self._device.type == "cuda")

    def views(self, size: int) -> Inputs:
        """Return the inputs that `fill` writes for a pass of this size. Their addresses depend only on the size."""
        views = {name: self._buffer[part] for name, part in self._layout(size).fields.items()}

        def span_list(name: str) -> SpanList:
            return SpanList(views[name].view(-1, SPAN_COLUMNS), views[f"{name}_count"])

        spans = None
        if self._with_spans:
            spans = Spans(views["order"], span_list("singles"), span_list("runs"), span_list("prefixes"))
        batch = AttentionMetadata(
            views["positions"], views["slot_mapping"], views["query_starts"], views["slots"], self._block_table, spans
        )
        return Inputs(views["token_ids"], views["token_slots"], batch)

    def _compute_fields(self, tokens: Tokens) -> dict[str, np.ndarray]:
        is_sequence_boundary = np.ones(len(tokens) + 1, bool)
        is_sequence_boundary[1:-1] = tokens.slots[1:] != tokens.slots[:-1]
        query_starts = np.flatnonzero(is_sequence_boundary)
        sequence_slots = tokens.slots[query_starts[:-1]]
        table_columns, offsets_in_block = np.divmod(tokens.positions, BLOCK_TOKENS)
        blocks = self._host_block_table[tokens.slots, table_columns]
        fields = {
            "token_ids": tokens.ids,
            "token_slots": tokens.slots,
            "positions": tokens.positions,
            "slot_mapping": blocks * BLOCK_TOKENS + offsets_in_block,
            "query_starts": query_starts,
            "slots": sequence_slots,
        }
        if self._with_spans:
            plan = plan_spans(query_starts, sequence_slots, tokens.positions, self._prefixes)
            fields["order"] = plan.order
            for name in _SPAN_LISTS:
                table = getattr(plan, name)
                fields[name] = table.ravel()
                fields[f"{name}_count"] = np.array([len(table)])
        return fields

    def _compute_layout(self, size: int) -> _Layout:
        sequences = min(size, self._slots)
        lengths = {
            "token_ids": size,
            "token_slots": size,
            "positions": size,
            "slot_mapping": size,
            "query_starts": sequences + 1,
            "slots": sequences,
        }
        if self._with_spans:
            lengths["order"] = size
            lengths["singles"] = SPAN_COLUMNS * sequences
            lengths["prefixes"] = SPAN_COLUMNS * sequences
            lengths["runs"] = SPAN_COLUMNS * (sequences + size // SPAN_TOKENS)
            for name in _SPAN_LISTS:
                lengths[f"{name}_count"] = 1
        fields = {}
        end = 0
        for name, length in lengths.items():
            fields[name] = slice(end, end + length)
            alignment_gap = -length % _ALIGNMENT
            end += length + alignment_gap
        return _Layout(fields, end)
