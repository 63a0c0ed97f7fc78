"""Applies rotary position embeddings (RoPE) on the CPU, and writes keys and values into the paged KV cache.

The key cache is [block, KV head, width, 16 tokens], and the value cache is [block, KV head, 16 tokens, padded width].
`attention.py` gives the reasons.
"""

import numpy as np
from numba import prange

from engine.kernels.cpu.jit import Array, inlined, parallel_kernel
from engine.kernels.cpu.simd import LANES, load, splat, store


@inlined
def copy_scaled(source: Array, factor: float, target: Array) -> None:
    """Fill the row `target` with the start of the row `source`, times `factor`."""
    vectorized_end = len(target) // LANES * LANES
    for index in range(0, vectorized_end, LANES):
        store(target, index, load(source, index) * splat(factor))
    for index in range(vectorized_end, len(target)):
        target[index] = source[index] * factor


@inlined
def _rotate(heads: Array, cos: Array, sin: Array) -> None:
    """Rotate one token's [heads, width] in place. As in transformers, feature i pairs with feature i + width / 2."""
    half = heads.shape[1] // 2
    vectorized_end = half // LANES * LANES
    for index in range(len(heads)):
        head = heads[index]
        for feature in range(0, vectorized_end, LANES):
            lows = load(head, feature)
            highs = load(head, feature + half)
            store(head, feature, lows * load(cos, feature) - highs * load(sin, feature))
            store(head, feature + half, highs * load(cos, feature + half) + lows * load(sin, feature + half))
        for feature in range(vectorized_end, half):
            low = head[feature]
            high = head[feature + half]
            head[feature] = low * cos[feature] - high * sin[feature]
            head[feature + half] = high * cos[feature + half] + low * sin[feature + half]


@parallel_kernel(
    [
        "f4[:,:,:]",  # query: [tokens, query heads, key width]
        "f4[:,:,:]",  # key: [tokens, KV heads, key width]
        "f4[:,:,:]",  # value: [tokens, KV heads, value width]
        "f4[:,::1]",  # cos: [tokens, key width]
        "f4[:,::1]",  # sin: [tokens, key width]
        "i4[::1]",  # slot_mapping: [tokens]
        "f4[:,:,:,::1]",  # key_cache
        "f4[:,:,:,::1]",  # value_cache
    ]
)
def rotate_and_store(
    query: Array,
    key: Array,
    value: Array,
    cos: Array,
    sin: Array,
    slot_mapping: Array,
    key_cache: Array,
    value_cache: Array,
) -> None:
    """Rotate `query` and `key` in place, unless `cos` is empty, and then cache `key` and `value`.

    Each head's features must be adjacent in memory. Padding tokens, whose slot mapping is negative, are skipped.
    """
    for token in prange(len(slot_mapping)):
        if slot_mapping[token] < 0:
            continue
        if len(cos):
            _rotate(query[token], cos[token], sin[token])
            _rotate(key[token], cos[token], sin[token])
        block, index_in_block = divmod(slot_mapping[token], LANES)
        for head in range(key.shape[1]):
            for feature in range(key.shape[2]):
                key_cache[block, head, feature, index_in_block] = key[token, head, feature]
            cached_value = value_cache[block, head, index_in_block, : value.shape[2]]
            copy_scaled(value[token, head], np.float32(1), cached_value)
