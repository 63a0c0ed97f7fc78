"""The blocks of the KV cache: their reference counts, and the prefix cache that lets sequences share them."""

from collections import OrderedDict
from functools import partial
from itertools import takewhile
from operator import is_not
from typing import NamedTuple, cast

from engine.config import BLOCK_TOKENS
from engine.core.block_hashes import block_hash, common_block_hashes, partial_block_hash
from engine.core.sequence import Sequence

_is_hit = partial(is_not, None)


def blocks_for(tokens: int) -> int:
    """How many blocks it takes to hold so many tokens."""
    return (tokens + BLOCK_TOKENS - 1) // BLOCK_TOKENS


class PartialHit(NamedTuple):
    """A cached, partly filled block. It must be copied, because the sequence that finds it will write to it."""

    block: int
    cached_tokens: int
    """How many of the sequence's tokens are cached, counting those in the full blocks before this one."""


class BlockPool:
    """Allocates blocks, and finds cached ones by their hashes.

    A released block stays in the prefix cache until its memory is needed. The least recently used is evicted first.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._ref_counts = [0] * size
        # A block that nothing refers to is either empty, or cached and evictable.
        self._empty = list(reversed(range(size)))
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_of_hash: dict[bytes, int] = {}
        self._hashes_of_block: dict[int, list[bytes]] = {}
        self._last_looked_up: Sequence | None = None

    @property
    def free(self) -> int:
        """How many blocks can be allocated."""
        return len(self._empty) + len(self._evictable)

    def find_prefix(self, sequence: Sequence) -> list[int]:
        """The cached full blocks with which the sequence begins."""
        # Jobs that begin alike are queued together, so reusing the last one's hashes hashes a long prefix about once.
        if self._last_looked_up and not sequence.block_hashes:
            sequence.block_hashes = common_block_hashes(sequence, self._last_looked_up)
        self._last_looked_up = sequence

        max_blocks = sequence.reusable_tokens // BLOCK_TOKENS
        # A prefix can have hundreds of blocks, so the known hashes are looked up without a Python loop.
        lookups = map(self._block_of_hash.get, sequence.block_hashes[:max_blocks])
        found = cast("list[int]", list(takewhile(_is_hit, lookups)))
        # Further hashes are computed only as far as the cache has blocks.
        while len(found) < max_blocks:
            block = self._block_of_hash.get(block_hash(sequence, len(found)))
            if block is None:
                break
            found.append(block)
        return found

    def find_partial_block(self, sequence: Sequence, full_blocks: int) -> PartialHit | None:
        """The cached block that has the most of the sequence's tokens after its first `full_blocks` blocks."""
        start = full_blocks * BLOCK_TOKENS
        longest = min(sequence.reusable_tokens, start + BLOCK_TOKENS - 1)
        for length in range(longest, start, -1):
            block = self._block_of_hash.get(partial_block_hash(sequence, length))
            if block is not None:
                return PartialHit(block, length)
        return None

    def free_blocks_needed(self, shared: list[int], tokens: int) -> int:
        """How many free blocks a sequence of `tokens` tokens uses up, if it begins with the `shared` blocks."""
        new_blocks = blocks_for(tokens) - len(shared)
        shared_but_free = len(self._evictable.keys() & shared)
        return new_blocks + shared_but_free

    def allocate(self) -> int:
        """Take a free block. A cached one is evicted only if no block is empty."""
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            self._uncache(block)
        self._ref_counts[block] = 1
        return block

    def share(self, blocks: list[int]) -> None:
        """Add a reference to each of these blocks, which are cached or in use."""
        ref_counts = self._ref_counts
        for block in blocks:
            if not ref_counts[block]:
                del self._evictable[block]
            ref_counts[block] += 1

    def release(self, blocks: list[int]) -> None:
        """Drop a reference to each of these blocks."""
        ref_counts = self._ref_counts
        # Go backwards, so that a prefix is evicted later than the blocks that continue it.
        for block in reversed(blocks):
            ref_counts[block] -= 1
            if ref_counts[block]:
                continue
            if block in self._hashes_of_block:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def discard(self, blocks: list[int]) -> None:
        """Release blocks that will not be asked for again. They are emptied, so that they displace no useful ones."""
        for block in blocks:
            if self._ref_counts[block] == 1:
                self._uncache(block)
        self.release(blocks)

    def cache_full_blocks(self, sequence: Sequence) -> None:
        """Put the sequence's full blocks in the prefix cache.

        This may be called before the step that fills them has run. Steps run in order, and each layer writes all of
        a step's keys and values before it reads any.
        """
        full_blocks = min(sequence.computed, len(sequence.tokens)) // BLOCK_TOKENS
        if full_blocks > sequence.cached_blocks:
            block_hash(sequence, full_blocks - 1)  # This computes the earlier hashes too.
        for block_index in range(sequence.cached_blocks, full_blocks):
            self._cache(sequence.blocks[block_index], sequence.block_hashes[block_index])
        sequence.cached_blocks = full_blocks

    def cache_all_blocks(self, sequence: Sequence) -> None:
        """Put all the blocks of a sequence that has ended in the prefix cache, even the partly filled one.

        Each of its last positions gets a hash, because the next sequence may continue from any of them, as it does
        after a stop string.
        """
        self.cache_full_blocks(sequence)
        end = min(sequence.computed, len(sequence.tokens))
        for length in range(max(1, end - BLOCK_TOKENS), end + 1):
            if length % BLOCK_TOKENS:
                self._cache(sequence.blocks[length // BLOCK_TOKENS], partial_block_hash(sequence, length))

    def _cache(self, block: int, content_hash: bytes) -> None:
        if content_hash not in self._block_of_hash:
            self._block_of_hash[content_hash] = block
            self._hashes_of_block.setdefault(block, []).append(content_hash)

    def _uncache(self, block: int) -> None:
        for content_hash in self._hashes_of_block.pop(block, ()):
            del self._block_of_hash[content_hash]
