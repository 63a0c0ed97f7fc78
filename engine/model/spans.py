"""Cuts a pass's attention into spans, and finds the prefixes that are worth reading once for many."""

from dataclasses import dataclass

import numpy as np

from engine.config import BLOCK_TOKENS
from engine.kernels.inputs import SPAN_TOKENS

LEAST_SHARED_BLOCKS = 8
LEAST_SHARERS = 32  # in the whole pass. With fewer, a pass of its own for the prefixes has too few programs.
_GOOD_GROUP = 8


@dataclass(frozen=True, slots=True)
class SpanPlan:
    """`Spans` on the host."""

    order: np.ndarray
    singles: np.ndarray
    runs: np.ndarray
    prefixes: np.ndarray


def plan_spans(query_starts: np.ndarray, slots: np.ndarray, positions: np.ndarray, table: np.ndarray) -> SpanPlan:
    lengths = np.diff(query_starts)
    single = lengths == 1
    rows, single_slots = query_starts[:-1][single], slots[single]
    depths, groups = _shared_prefixes(table, single_slots, positions[rows] // BLOCK_TOKENS)
    by_group = np.argsort(groups, kind="stable")
    rows, single_slots, groups = rows[by_group], single_slots[by_group], groups[by_group]
    shared, count = depths[by_group] * BLOCK_TOKENS, len(rows)
    singles = np.stack([np.arange(count), np.ones(count, np.int64), single_slots, shared], 1)

    _, heads, sizes = np.unique(groups, return_index=True, return_counts=True)
    sharing = shared[heads] > 0
    heads = heads[sharing]
    prefixes = _cut(heads, sizes[sharing], single_slots[heads], shared[heads])

    long = lengths[~single]
    runs = _cut(count + long.cumsum() - long, long, slots[~single], np.zeros_like(long))
    return SpanPlan(np.concatenate([rows, np.flatnonzero(np.repeat(~single, lengths))]), singles, runs, prefixes)


def _cut(firsts: np.ndarray, sizes: np.ndarray, slots: np.ndarray, shared: np.ndarray) -> np.ndarray:
    pieces = -(-sizes // SPAN_TOKENS)
    owner = np.repeat(np.arange(len(sizes)), pieces)
    offset = (np.arange(len(owner)) - (pieces.cumsum() - pieces)[owner]) * SPAN_TOKENS
    counts = np.minimum(SPAN_TOKENS, sizes[owner] - offset)
    return np.stack([firsts[owner] + offset, counts, slots[owner], shared[owner]], 1)


def _shared_prefixes(table: np.ndarray, slots: np.ndarray, full_blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each sequence, the blocks of its shared prefix, and the last of them, which names the group; or 0 and -1.

    A block is shared only by sequences with the same tokens up to its end. Each takes its longest prefix
    that a good group has, so that pairs of choices do not break up the group of a system prompt.
    """
    depths, groups = np.zeros(len(slots), np.int64), np.full(len(slots), -1)
    long = np.flatnonzero(full_blocks >= LEAST_SHARED_BLOCKS)
    if len(long) < LEAST_SHARERS:
        return depths, groups
    _, kind, sizes = np.unique(table[slots[long], LEAST_SHARED_BLOCKS - 1], return_inverse=True, return_counts=True)
    sharers, wanted = long[sizes[kind] > 1], np.minimum(sizes[kind][sizes[kind] > 1], _GOOD_GROUP)
    if len(sharers) < LEAST_SHARERS:
        return depths, groups
    full = full_blocks[sharers]
    blocks = table[slots[sharers], LEAST_SHARED_BLOCKS - 1 : full.max()]
    # Past a sequence's end, its row holds an earlier owner's blocks.
    own = np.arange(LEAST_SHARED_BLOCKS - 1, full.max()) < full[:, None]
    enough = own & (np.bincount(blocks[own]).take(blocks, mode="clip") >= wanted[:, None])
    reach = np.where(enough.all(1), enough.shape[1], enough.argmin(1))
    depths[sharers] = LEAST_SHARED_BLOCKS - 1 + reach
    groups[sharers] = blocks[np.arange(len(sharers)), reach - 1]
    return depths, groups
