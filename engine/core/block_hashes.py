"""The hashes by which the prefix cache finds blocks. A block's hash covers every token up to the block's end."""

from bisect import bisect_left
from hashlib import blake2b

from engine.config import BLOCK_TOKENS
from engine.core.sequence import Sequence

_HASH_BYTES = 16


def block_hash(sequence: Sequence, block_index: int) -> bytes:
    """The hash of one of the sequence's full blocks. It and all earlier ones are kept in `sequence.block_hashes`."""
    hashes = sequence.block_hashes
    while len(hashes) <= block_index:
        parent_hash = hashes[-1] if hashes else b""
        start = len(hashes) * BLOCK_TOKENS
        tokens = sequence.tokens[start : start + BLOCK_TOKENS].tobytes()
        hashes.append(blake2b(parent_hash + tokens, digest_size=_HASH_BYTES).digest())
    return hashes[block_index]


def partial_block_hash(sequence: Sequence, length: int) -> bytes:
    """The hash of the partly filled block in which the sequence's first `length` tokens end."""
    full_blocks = length // BLOCK_TOKENS
    parent_hash = block_hash(sequence, full_blocks - 1) if full_blocks else b""
    tokens = sequence.tokens[full_blocks * BLOCK_TOKENS : length].tobytes()
    return blake2b(tokens, key=parent_hash, person=b"tail", digest_size=_HASH_BYTES).digest()


def common_block_hashes(sequence: Sequence, hashed: Sequence) -> list[bytes]:
    """The hashes that `hashed` already has for the blocks with which both sequences begin.

    Comparing tokens is far faster than hashing them.
    """
    tokens = sequence.tokens.tobytes()

    def differ_within(blocks: int) -> bool:
        return not tokens.startswith(memoryview(hashed.tokens)[: blocks * BLOCK_TOKENS])

    block_counts = range(1, len(hashed.block_hashes) + 1)
    common_blocks = bisect_left(block_counts, True, key=differ_within)
    return hashed.block_hashes[:common_blocks]
