"""Who owns each block of the KV cache, and which blocks can be shared."""

from bisect import bisect_left
from collections import OrderedDict
from functools import partial
from hashlib import blake2b
from itertools import takewhile
from operator import is_not
from typing import cast

from engine.config import BLOCK_TOKENS
from engine.core.sequence import Sequence


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class BlockPool:
    """A released block keeps its content until it is needed, least recently used first."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._owners = [0] * size
        self._empty = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._holds: dict[str, list[int]] = {}  # oldest first
        self._names: dict[int, list[bytes]] = {}
        self._last_looked_up: Sequence | None = None

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def find_prefix(self, sequence: Sequence) -> list[int]:
        """The blocks that hold the sequence's beginning."""
        self._reuse_digests(sequence)
        most = sequence.reusable // BLOCK_TOKENS
        found = list(takewhile(partial(is_not, None), map(self._block_of.get, sequence.digests[:most])))
        # Digests are computed only as far as the cache has blocks.
        while len(found) < most and (block := self._block_of.get(_digest(sequence, len(found)))) is not None:
            found.append(block)
        return cast("list[int]", found)

    def find_tail(self, sequence: Sequence, full_blocks: int) -> tuple[int, int] | None:
        """A block to copy, which goes on after `full_blocks`, and the sequence's length with it."""
        start = full_blocks * BLOCK_TOKENS
        for length in range(min(sequence.reusable, start + BLOCK_TOKENS - 1), start, -1):
            if (block := self._block_of.get(_tail_digest(sequence, length))) is not None:
                return block, length
        return None

    def cost(self, shared: list[int], tokens: int) -> int:
        """The free blocks that `tokens` tokens take when they begin with the `shared` blocks."""
        return blocks_for(tokens) - len(shared) + len(self._idle.keys() & shared)

    def share(self, blocks: list[int]) -> None:
        owners = self._owners
        for block in blocks:
            if not owners[block]:
                del self._idle[block]
            owners[block] += 1

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            self._forget(block)
        self._owners[block] = 1
        return block

    def publish(self, sequence: Sequence) -> None:
        """Offer the sequence's full blocks for sharing.

        This may precede the step that fills them: steps run in order, and each layer
        writes all of a step's keys and values before it reads any.
        """
        full = min(sequence.computed, len(sequence.tokens)) // BLOCK_TOKENS
        if full > sequence.published:
            _digest(sequence, full - 1)  # This computes the earlier ones too.
        for place in range(sequence.published, full):
            self._name(sequence.blocks[place], sequence.digests[place])
        sequence.published = full

    def publish_tail(self, sequence: Sequence) -> None:
        """Offer all that a sequence leaves. The next may go on from any of its last tokens, as after a stop string."""
        self.publish(sequence)
        end = min(sequence.computed, len(sequence.tokens))
        for length in range(max(1, end - BLOCK_TOKENS), end + 1):
            if length % BLOCK_TOKENS:
                self._name(sequence.blocks[length // BLOCK_TOKENS], _tail_digest(sequence, length))

    def hold(self, name: str, blocks: list[int]) -> None:
        """Own blocks on a session's behalf, in place of its last. Holds take half the pool at most."""
        self.share(blocks)
        self.release(self._holds.pop(name, []))
        self._holds[name] = list(blocks)
        while sum(map(len, self._holds.values())) > self.size // 2:
            self.drop_oldest_hold()

    def drop_oldest_hold(self) -> bool:
        if name := next(iter(self._holds), None):
            self.release(self._holds.pop(name))
        return name is not None

    def end_hold(self, name: str) -> None:
        """Nothing will go on from these blocks, so they are emptied instead of displacing useful ones."""
        blocks = self._holds.pop(name, [])
        for block in blocks:
            if self._owners[block] == 1:
                self._forget(block)
        self.release(blocks)

    def release(self, blocks: list[int]) -> None:
        owners = self._owners
        # Backwards, so that a prefix outlives the blocks that continue it.
        for block in reversed(blocks):
            owners[block] -= 1
            if owners[block]:
                continue
            if block in self._names:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def _reuse_digests(self, sequence: Sequence) -> None:
        """Take the digests of the blocks that the last sequence began with too. Comparing is far faster than hashing.

        Jobs that begin alike are queued together, so a long prefix is hashed about once.
        """
        last = self._last_looked_up or sequence
        self._last_looked_up = sequence
        if sequence.digests:
            return
        tokens = sequence.tokens.tobytes()

        def differ_within(blocks: int) -> bool:
            return not tokens.startswith(memoryview(last.tokens)[: blocks * BLOCK_TOKENS])

        sequence.digests = last.digests[: bisect_left(range(1, len(last.digests) + 1), True, key=differ_within)]

    def _forget(self, block: int) -> None:
        for digest in self._names.pop(block, ()):
            del self._block_of[digest]

    def _name(self, block: int, digest: bytes) -> None:
        if digest not in self._block_of:
            self._block_of[digest] = block
            self._names.setdefault(block, []).append(digest)


def _tail_digest(sequence: Sequence, length: int) -> bytes:
    full = length // BLOCK_TOKENS
    tokens = sequence.tokens[full * BLOCK_TOKENS : length].tobytes()
    return blake2b(tokens, key=_digest(sequence, full - 1) if full else b"", person=b"tail", digest_size=16).digest()


def _digest(sequence: Sequence, place: int) -> bytes:
    digests = sequence.digests
    while len(digests) <= place:
        start = len(digests) * BLOCK_TOKENS
        tokens = sequence.tokens[start : start + BLOCK_TOKENS].tobytes()
        digests.append(blake2b((digests[-1] if digests else b"") + tokens, digest_size=16).digest())
    return digests[place]
