"""Finds the prefixes that enough running sequences share for attention to read them once for all."""

import numpy as np

LEAST_SHARED_BLOCKS = 8
LEAST_SHARERS = 32  # in the whole pass. With fewer, a pass of its own for the prefixes has too few programs.
NO_GROUP = -1
_GOOD_GROUP = 8
_NEWCOMERS_BETWEEN_SEARCHES = 16


class SharedPrefixes:
    """A running sequence keeps its blocks, so its prefix is remembered from step to step.

    A newcomer joins one of the known groups. All prefixes are searched for anew only after many have come.
    """

    def __init__(self, block_table: np.ndarray) -> None:
        self._table = block_table
        self._known = np.zeros(len(block_table), bool)
        self._depths = np.zeros(len(block_table), np.int64)
        self._groups = np.full(len(block_table), NO_GROUP)
        self._group_blocks = np.empty(0, np.int64)
        self._group_depths = np.empty(0, np.int64)
        self._newcomers = 0

    def forget(self, slots: np.ndarray) -> None:
        """These slots have new sequences."""
        self._known[slots] = False

    def find(self, slots: np.ndarray, full_blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """For each sequence, how many blocks its shared prefix has, and the last of them, which names its group.

        A sequence that shares none has 0 and NO_GROUP. The result is None if too few share any.
        """
        if len(slots) < LEAST_SHARERS:
            return None
        is_new = ~self._known[slots]
        if is_new.any():
            self._newcomers += int(is_new.sum())
            if self._newcomers >= _NEWCOMERS_BETWEEN_SEARCHES:
                self._search(slots, full_blocks)
            else:
                self._join_groups(slots[is_new], full_blocks[is_new])
        depths = self._depths[slots]
        if np.count_nonzero(depths) < LEAST_SHARERS:
            return None
        return depths, self._groups[slots]

    def _search(self, slots: np.ndarray, full_blocks: np.ndarray) -> None:
        self._remember(slots, _shared_depths(self._table, slots, full_blocks))
        sharers = slots[self._depths[slots] > 0]
        self._group_blocks, members = np.unique(self._groups[sharers], return_index=True)
        self._group_depths = self._depths[sharers[members]]
        self._newcomers = 0

    def _join_groups(self, slots: np.ndarray, full_blocks: np.ndarray) -> None:
        has_block = self._table[slots[:, None], self._group_depths - 1] == self._group_blocks
        is_member = has_block & (self._group_depths <= full_blocks[:, None])
        self._remember(slots, (is_member * self._group_depths).max(1, initial=0))

    def _remember(self, slots: np.ndarray, depths: np.ndarray) -> None:
        self._depths[slots] = depths
        self._groups[slots] = np.where(depths > 0, self._table[slots, depths - 1], NO_GROUP)
        self._known[slots] = True


def _shared_depths(table: np.ndarray, slots: np.ndarray, full_blocks: np.ndarray) -> np.ndarray:
    """The blocks of each sequence's longest prefix that a good group has.

    Asking for a good group keeps pairs of choices from breaking up the large group of a system prompt.
    Sequences that share a block share all those before it, so a bisection finds the depths, for all at once.
    """
    depths = np.zeros(len(slots), np.int64)
    long = np.flatnonzero(full_blocks >= LEAST_SHARED_BLOCKS)
    group_sizes = _count_equals(table[slots[long], LEAST_SHARED_BLOCKS - 1])
    sharers = long[group_sizes > 1]
    if len(sharers) < LEAST_SHARERS:
        return depths
    wanted_sizes = np.minimum(group_sizes[group_sizes > 1], _GOOD_GROUP)
    depths[sharers] = LEAST_SHARED_BLOCKS
    deepest = int(full_blocks[sharers].max()) - LEAST_SHARED_BLOCKS
    for bit in reversed(range(deepest.bit_length())):
        tried = depths[sharers] + (1 << bit)
        # Past a sequence's end, its row of the table holds an earlier owner's blocks.
        fits = tried <= full_blocks[sharers]
        candidates = sharers[fits]
        is_shared = _count_equals(table[slots[candidates], tried[fits] - 1]) >= wanted_sizes[fits]
        depths[candidates[is_shared]] += 1 << bit
    return depths


def _count_equals(blocks: np.ndarray) -> np.ndarray:
    """How often each of the blocks occurs. This is several times as fast as `np.unique`, which sorts."""
    index_of_block = np.empty(blocks.max(initial=0) + 1, np.int32)
    index_of_block[blocks] = np.arange(len(blocks))
    representatives = index_of_block[blocks]
    counts: np.ndarray = np.bincount(representatives)[representatives]
    return counts
