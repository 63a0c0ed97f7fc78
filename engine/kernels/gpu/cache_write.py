"""Applies rotary position embeddings (RoPE) in Triton, and writes keys and values into the paged KV cache.

Queries, keys and values are [token, head, width]. Both caches are [block, KV head, token in the block, width].
"""

from typing import TypeAlias

import triton
import triton.language as tl

from engine.config import BLOCK_TOKENS

_BLOCK_TOKENS = tl.constexpr(BLOCK_TOKENS)

Pointer: TypeAlias = tl.tensor


@triton.jit
def _copy_heads(
    source: Pointer,
    source_stride: int,
    target: Pointer,
    target_stride: int,
    cos: Pointer,
    sin: Pointer,
    token: tl.tensor,
    HEADS: tl.constexpr,
    HEADS_PADDED: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDTH_PADDED: tl.constexpr,
) -> None:
    """Copy one token's heads, and rotate them on the way unless `cos` is None. The strides are from head to head."""
    head = tl.arange(0, HEADS_PADDED)[:, None]
    if cos is None:
        feature = tl.arange(0, WIDTH_PADDED)[None, :]
        mask = (head < HEADS) & (feature < WIDTH)
        targets = target + head * target_stride + feature
        sources = source + head * source_stride + feature
        tl.store(targets, tl.load(sources, mask=mask), mask)
    else:
        half: tl.constexpr = WIDTH // 2
        feature = tl.arange(0, WIDTH_PADDED // 2)[None, :]
        mask = (head < HEADS) & (feature < half)
        sources = source + head * source_stride + feature
        low = tl.load(sources, mask=mask).to(tl.float32)
        high = tl.load(sources + half, mask=mask).to(tl.float32)
        # The two halves of transformers' tables are the same, so only the first is read.
        cosine = tl.load(cos + token * WIDTH + feature, mask=feature < half).to(tl.float32)
        sine = tl.load(sin + token * WIDTH + feature, mask=feature < half).to(tl.float32)
        tl.debug_barrier()  # The target may be the source, and several threads may hold the same element.
        dtype: tl.constexpr = target.dtype.element_ty
        targets = target + head * target_stride + feature
        tl.store(targets, (low * cosine - high * sine).to(dtype), mask)
        tl.store(targets + half, (high * cosine + low * sine).to(dtype), mask)


@triton.jit
def rotate_and_store(
    query: Pointer,
    key: Pointer,
    value: Pointer,
    cos: Pointer,
    sin: Pointer,
    slot_mapping: Pointer,
    key_cache: Pointer,
    value_cache: Pointer,
    query_token_stride: int,
    query_head_stride: int,
    key_token_stride: int,
    key_head_stride: int,
    value_token_stride: int,
    value_head_stride: int,
    HEADS: tl.constexpr,
    HEADS_PADDED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KV_HEADS_PADDED: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    KEY_WIDTH_PADDED: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    VALUE_WIDTH_PADDED: tl.constexpr,
) -> None:
    """Rotate the queries in place, and cache the rotated keys and the values. If `cos` is None, nothing is rotated.

    There is one program for each token. Padding tokens, whose slot mapping is negative, are skipped.
    """
    token = tl.program_id(0).to(tl.int64)
    cache_slot = tl.load(slot_mapping + token).to(tl.int64)
    if cache_slot >= 0:
        block = cache_slot // _BLOCK_TOKENS
        first_head_row = block * KV_HEADS * _BLOCK_TOKENS + cache_slot % _BLOCK_TOKENS
        if cos is not None:
            query_heads = query + token * query_token_stride
            _copy_heads(
                source=query_heads,
                source_stride=query_head_stride,
                target=query_heads,
                target_stride=query_head_stride,
                cos=cos,
                sin=sin,
                token=token,
                HEADS=HEADS,
                HEADS_PADDED=HEADS_PADDED,
                WIDTH=KEY_WIDTH,
                WIDTH_PADDED=KEY_WIDTH_PADDED,
            )
        _copy_heads(
            source=key + token * key_token_stride,
            source_stride=key_head_stride,
            target=key_cache + first_head_row * KEY_WIDTH,
            target_stride=_BLOCK_TOKENS * KEY_WIDTH,
            cos=cos,
            sin=sin,
            token=token,
            HEADS=KV_HEADS,
            HEADS_PADDED=KV_HEADS_PADDED,
            WIDTH=KEY_WIDTH,
            WIDTH_PADDED=KEY_WIDTH_PADDED,
        )
        _copy_heads(
            source=value + token * value_token_stride,
            source_stride=value_head_stride,
            target=value_cache + first_head_row * VALUE_WIDTH,
            target_stride=_BLOCK_TOKENS * VALUE_WIDTH,
            cos=None,
            sin=None,
            token=token,
            HEADS=KV_HEADS,
            HEADS_PADDED=KV_HEADS_PADDED,
            WIDTH=VALUE_WIDTH,
            WIDTH_PADDED=VALUE_WIDTH_PADDED,
        )
