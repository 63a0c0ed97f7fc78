"""Sampling on the CPU, without sorting the vocabulary. It gives the same tokens as the reference.

A token's weight is `exp((logit - max logit) / temperature)`, from 0 to 1. Top-k, top-p and min-p each come down to a
threshold on the weights, and the first two are found by bisection. The tokens that reach the highest threshold then run
the exponential race that `engine.kernels.noise` describes.
"""

from typing import Any

import numpy as np
from numba import prange

from engine.kernels.cpu.jit import Array, cached_parallel, compiled
from engine.kernels.cpu.simd import LANES, load, maximum, reduce_max, reduce_sum, splat, store, where_at_least
from engine.kernels.cpu.simd_math import exp
from engine.kernels.noise import BELOW_ONE, BITS_OF_ONE, MURMUR_FIRST, MURMUR_SECOND, UINT32_MASK


@compiled
def _max_logit(logits: Array) -> Any:
    vectorized_end = len(logits) // LANES * LANES
    maxima = splat(-np.inf)
    for token in range(0, vectorized_end, LANES):
        maxima = maximum(load(logits, token), maxima)
    largest = reduce_max(maxima)
    for token in range(vectorized_end, len(logits)):
        largest = max(largest, logits[token])
    return largest


@compiled
def _total_kept(weights: Array, threshold: float, by_count: bool) -> Any:
    """Return the sum of the weights that reach `threshold`, or with `by_count` their number."""
    sums = splat(0)
    thresholds = splat(threshold)
    for token in range(0, len(weights), LANES):
        vector = load(weights, token)
        terms = splat(1) if by_count else vector
        sums = sums + where_at_least(vector, thresholds, terms)
    return reduce_sum(sums)


@compiled
def _highest_threshold(weights: Array, wanted: float, by_count: bool) -> Any:
    """Return the highest threshold at which `_total_kept` is at least `wanted`.

    It bisects the threshold's bits, since floats from 0 to 1 are in the same order as their bits.
    """
    low = 0
    high = BITS_OF_ONE
    while low < high:
        middle = (low + high + 1) // 2
        threshold = np.int32(middle).view(np.float32)
        if _total_kept(weights, threshold, by_count) >= wanted:
            low = middle
        else:
            high = middle - 1
    return np.int32(low).view(np.float32)


@compiled
def _shortlist(weights: Array, threshold: float) -> tuple[Array, Array]:
    """Return the tokens that reach `threshold`, and their weights, which are padded with zeros to whole vectors."""
    tokens = np.empty(len(weights), np.int64)
    kept_weights = np.empty(len(weights) + LANES, np.float32)
    count = 0
    for start in range(0, len(weights), LANES):
        kept_in_vector = reduce_sum(where_at_least(load(weights, start), splat(threshold), splat(1)))
        if kept_in_vector:
            for token in range(start, start + LANES):
                # To spare a branch, every token is written, and the next one overwrites it unless it is kept.
                tokens[count] = token
                kept_weights[count] = weights[token]
                count += weights[token] >= threshold
    store(kept_weights, count, splat(0))
    padded_count = (count + LANES - 1) // LANES * LANES
    return tokens[:count], kept_weights[:padded_count]


@compiled
def _murmur_mix(x: int) -> int:
    x = ((x ^ (x >> 16)) * MURMUR_FIRST) & UINT32_MASK
    x = ((x ^ (x >> 13)) * MURMUR_SECOND) & UINT32_MASK
    return x ^ (x >> 16)


@compiled
def _exponential_race(tokens: Array, weights: Array, threshold: float, keys: Array) -> int:
    """Of the tokens that reach `threshold`, return the one whose weight / exponential variate is highest."""
    winner = 0
    best_score = np.float32(0)
    for index in range(len(tokens)):
        token = int(tokens[index])
        weight = weights[index]
        if weight >= threshold:
            bits = _murmur_mix(token ^ keys[0])
            bits = _murmur_mix((bits + keys[1]) & UINT32_MASK)
            uniform = (np.float32(bits) + np.float32(0.5)) * np.float32(2.0**-32)
            uniform = min(uniform, np.float32(BELOW_ONE))
            # The variate is at least `uniform`, so most tokens lose before the logarithm is taken.
            if weight > best_score * uniform:
                score = np.float32(weight / -np.log1p(-uniform))
                if score > best_score:
                    winner = token
                    best_score = score
    return winner


@compiled
def _sample_row(logits: Array, temperature: float, top_k: int, top_p: float, min_p: float, keys: Array) -> int:
    vocab_size = len(logits)
    max_logit = _max_logit(logits)
    if temperature == 0:
        for token in range(vocab_size):
            if logits[token] == max_logit:
                return token
        return 0

    padded_size = (vocab_size + LANES - 1) // LANES * LANES
    weights = np.full(padded_size, -np.inf, np.float32)
    for token in range(vocab_size):
        weights[token] = logits[token]
    for token in range(0, len(weights), LANES):
        store(weights, token, exp((load(weights, token) - splat(max_logit)) / splat(temperature)))

    threshold = np.float32(0)
    if 0 < top_k < vocab_size:
        threshold = _highest_threshold(weights, top_k, by_count=True)
    mass = _total_kept(weights, threshold, by_count=False)

    # All the tokens below this weight together weigh less than top-p cuts off, so its bisection can leave them out.
    negligible = np.float32(min(1, (1 - top_p) * mass / len(weights) / 2))
    tokens, kept_weights = _shortlist(weights, max(threshold, negligible))
    if top_p < 1:
        top_p_threshold = _highest_threshold(kept_weights, top_p * mass, by_count=False)
        threshold = max(threshold, top_p_threshold)
    threshold = max(threshold, np.float32(min_p))
    winner: int = _exponential_race(tokens, kept_weights, threshold, keys)
    return winner


@cached_parallel
def sample(
    logits: Array, rows: Array, temperature: Array, top_k: Array, top_p: Array, min_p: Array, keys: Array, out: Array
) -> None:
    """Write a token into `out` for each of `rows`. The arguments from `rows` to `keys` are a `SamplingBatch`."""
    for i in prange(len(rows)):
        out[i] = _sample_row(logits[rows[i]], temperature[i], top_k[i], top_p[i], min_p[i], keys[i])
