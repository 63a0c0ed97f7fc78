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
    lengths = query_starts[1:] - query_starts[:-1]
    single = lengths == 1
    rows, single_slots = query_starts[:-1][single], slots[single]
    count = len(rows)
    singles, prefixes = np.empty((count, 4), np.int32), np.empty((0, 4), np.int32)
    singles[:, 0], singles[:, 1], singles[:, 3] = np.arange(count), 1, 0
    if found := _shared_prefixes(table, single_slots, positions[rows] // BLOCK_TOKENS):
        by_group = np.argsort(found[1])
        rows, single_slots, depths, groups = (column[by_group] for column in (rows, single_slots, *found))
        singles[:, 3] = depths * BLOCK_TOKENS
        heads = np.flatnonzero(groups != np.append(-1, groups[:-1]))
        prefixes = _cut(heads, np.append(heads[1:], count) - heads, single_slots[heads], singles[heads, 3])
    singles[:, 2] = single_slots

    long = lengths[~single]
    runs = _cut(count + long.cumsum() - long, long, slots[~single], np.zeros_like(long))
    return SpanPlan(np.concatenate([rows, np.flatnonzero(np.repeat(~single, lengths))]), singles, runs, prefixes)


def _cut(firsts: np.ndarray, sizes: np.ndarray, slots: np.ndarray, shared: np.ndarray) -> np.ndarray:
    pieces = -(-sizes // SPAN_TOKENS)
    owner = np.repeat(np.arange(len(sizes)), pieces)
    offset = (np.arange(len(owner)) - (pieces.cumsum() - pieces)[owner]) * SPAN_TOKENS
    counts = np.minimum(SPAN_TOKENS, sizes[owner] - offset)
    return np.stack([firsts[owner] + offset, counts, slots[owner], shared[owner]], 1)


def _shared_prefixes(
    table: np.ndarray, slots: np.ndarray, full_blocks: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """For each sequence, the blocks of its shared prefix, and the last of them, which names the group; or 0 and -1.

    A block is shared only by sequences with the same tokens up to its end. Each takes its longest prefix
    that a good group has, so that pairs of choices do not break up the group of a system prompt.
    """
    long = np.flatnonzero(full_blocks >= LEAST_SHARED_BLOCKS)
    if len(long) < LEAST_SHARERS:
        return None
    keys = table[slots[long], LEAST_SHARED_BLOCKS - 1]
    ranked = np.sort(keys)
    if np.count_nonzero(ranked[1:] == ranked[:-1]) < LEAST_SHARERS - 1:
        return None
    sizes = ranked.searchsorted(keys, "right") - ranked.searchsorted(keys)
    sharers, wanted = long[sizes > 1], np.minimum(sizes[sizes > 1], _GOOD_GROUP)
    depths, groups = np.zeros(len(slots), np.int64), np.full(len(slots), -1)
    full = full_blocks[sharers]
    blocks = table[slots[sharers], LEAST_SHARED_BLOCKS - 1 : full.max()]
    # Past a sequence's end, its row holds an earlier owner's blocks.
    own = np.arange(LEAST_SHARED_BLOCKS - 1, full.max()) < full[:, None]
    enough = own & (np.bincount(blocks[own]).take(blocks, mode="clip") >= wanted[:, None])
    reach = np.where(enough.all(1), enough.shape[1], enough.argmin(1))
    depths[sharers] = LEAST_SHARED_BLOCKS - 1 + reach
    groups[sharers] = blocks[np.arange(len(sharers)), reach - 1]
    return depths, groups
