"""Cuts a pass's attention into spans, which are the attention kernel's units of work."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from engine.config import BLOCK_TOKENS
from engine.kernels.inputs import SPAN_TOKENS
from engine.model.paged.prefixes import NO_GROUP, SharedPrefixes

Span = tuple[int, int, int, int]
"""A row of a `SpanList`."""


@dataclass(frozen=True, slots=True)
class SpanPlan:
    """`Spans` on the host."""

    order: np.ndarray
    singles: np.ndarray
    runs: np.ndarray
    prefixes: np.ndarray


def plan_spans(query_starts: np.ndarray, slots: np.ndarray, positions: np.ndarray, shared: SharedPrefixes) -> SpanPlan:
    """In `order`, the sequences with one query come first, group by group. The tokens of the others follow."""
    lengths = query_starts[1:] - query_starts[:-1]
    is_single = lengths == 1
    single_rows = query_starts[:-1][is_single]
    single_slots = slots[is_single]
    singles = np.zeros((len(single_rows), 4), np.int32)
    prefixes: list[Span] = []
    if found := shared.find(single_slots, positions[single_rows] // BLOCK_TOKENS):
        depths, groups = found
        by_group = groups.argsort()
        single_rows = single_rows[by_group]
        single_slots = single_slots[by_group]
        singles[:, 3] = depths[by_group] * BLOCK_TOKENS
        prefixes = _prefix_spans(groups[by_group], single_slots, singles[:, 3])
    singles[:, 0] = np.arange(len(singles))
    singles[:, 1] = 1
    singles[:, 2] = single_slots

    order = [single_rows]
    runs: list[Span] = []
    first = len(singles)
    for sequence in np.flatnonzero(~is_single).tolist():
        order.append(np.arange(query_starts[sequence], query_starts[sequence + 1]))
        runs += _cut(first, first + len(order[-1]), slots[sequence], 0)
        first += len(order[-1])
    return SpanPlan(np.concatenate(order), singles, _table(runs), _table(prefixes))


def _prefix_spans(groups: np.ndarray, slots: np.ndarray, shared_tokens: np.ndarray) -> list[Span]:
    """`groups` is sorted. A group reads its prefix through the block table of its first sequence."""
    starts = np.flatnonzero(groups[1:] != groups[:-1]) + 1
    spans = []
    for first, end in pairwise([0, *starts.tolist(), len(groups)]):
        if groups[first] != NO_GROUP:
            spans += _cut(first, end, slots[first], shared_tokens[first])
    return spans


def _cut(first: int, end: int, slot: int, shared_tokens: int) -> list[Span]:
    return [(start, min(SPAN_TOKENS, end - start), slot, shared_tokens) for start in range(first, end, SPAN_TOKENS)]


def _table(spans: list[Span]) -> np.ndarray:
    return np.array(spans, np.int32).reshape(-1, 4)
