"""Sampling without a sort. It gives the reference's tokens: see `engine.kernels.noise`."""

from typing import Any

import numpy as np
from numba import prange

from engine.kernels.cpu.lanes import (
    LANES,
    Array,
    compiled,
    exp,
    kernel,
    largest,
    load,
    maximum,
    splat,
    store,
    total,
    where_at_least,
)
from engine.kernels.noise import BELOW_ONE, MASK, MIX_FIRST, MIX_SECOND

_BITS_OF_ONE = 0x3F800000


@compiled
def _peak(logits: Array) -> Any:
    whole = len(logits) // LANES * LANES
    peaks = splat(-np.inf)
    for place in range(0, whole, LANES):
        peaks = maximum(load(logits, place), peaks)
    peak = largest(peaks)
    for place in range(whole, len(logits)):
        peak = max(peak, logits[place])
    return peak


@compiled
def _sum_from(weights: Array, floor: float, count: bool) -> Any:
    """The sum, or the count, of the weights that reach `floor`."""
    sums, floors = splat(0), splat(floor)
    for place in range(0, len(weights), LANES):
        part = load(weights, place)
        sums = sums + where_at_least(part, floors, splat(1) if count else part)
    return total(sums)


@compiled
def _highest_floor(weights: Array, wanted: float, count: bool) -> Any:
    """The highest floor that keeps `wanted`. Floats from 0 to 1 are in the order of their bits."""
    low, high = 0, _BITS_OF_ONE
    while low < high:
        middle = (low + high + 1) // 2
        if _sum_from(weights, np.int32(middle).view(np.float32), count) >= wanted:
            low = middle
        else:
            high = middle - 1
    return np.int32(low).view(np.float32)


@compiled
def _shortlist(weights: Array, floor: float) -> tuple[Array, Array]:
    """The tokens that reach `floor`, and their weights, padded with zeros to whole vectors."""
    tokens, kept, count = np.empty(len(weights), np.int64), np.empty(len(weights) + LANES, np.float32), 0
    for place in range(0, len(weights), LANES):
        if total(where_at_least(load(weights, place), splat(floor), splat(1))):
            for token in range(place, place + LANES):
                tokens[count], kept[count] = token, weights[token]
                count += weights[token] >= floor
    store(kept, count, splat(0))
    return tokens[:count], kept[: (count + LANES - 1) // LANES * LANES]


@compiled
def _mix(x: int) -> int:
    x = ((x ^ (x >> 16)) * MIX_FIRST) & MASK
    x = ((x ^ (x >> 13)) * MIX_SECOND) & MASK
    return x ^ (x >> 16)


@compiled
def _race(tokens: Array, weights: Array, floor: float, keys: Array) -> int:
    winner, best = 0, np.float32(0)
    for place in range(len(tokens)):
        token, weight = int(tokens[place]), weights[place]
        if weight >= floor:
            bits = _mix((_mix(token ^ keys[0]) + keys[1]) & MASK)
            uniform = min((np.float32(bits) + np.float32(0.5)) * np.float32(2.0**-32), np.float32(BELOW_ONE))
            # The variate is at least `uniform`, so most tokens lose before the logarithm.
            if weight > best * uniform:
                score = np.float32(weight / -np.log1p(-uniform))
                if score > best:
                    winner, best = token, score
    return winner


@compiled
def _draw(logits: Array, temperature: float, top_k: int, top_p: float, min_p: float, keys: Array) -> int:
    peak = _peak(logits)
    if temperature == 0:
        for token in range(len(logits)):
            if logits[token] == peak:
                return token
        return 0
    weights = np.full((len(logits) + LANES - 1) // LANES * LANES, -np.inf, np.float32)
    for token in range(len(logits)):
        weights[token] = logits[token]
    for place in range(0, len(weights), LANES):
        store(weights, place, exp((load(weights, place) - splat(peak)) / splat(temperature)))
    floor = _highest_floor(weights, top_k, True) if 0 < top_k < len(logits) else np.float32(0)
    mass = _sum_from(weights, floor, False)
    # Together, the tokens below this floor weigh less than top-p cuts off.
    tokens, kept = _shortlist(weights, max(floor, np.float32(min(1, (1 - top_p) * mass / len(weights) / 2))))
    if top_p < 1:
        floor = max(floor, _highest_floor(kept, top_p * mass, False))
    winner: int = _race(tokens, kept, max(floor, np.float32(min_p)), keys)
    return winner


@kernel("void(f4[:,::1], i8[::1], f4[::1], i8[::1], f4[::1], f4[::1], i8[:,::1], i8[::1])")
def sample(
    logits: Array, rows: Array, temperature: Array, top_k: Array, top_p: Array, min_p: Array, keys: Array, out: Array
) -> None:
    for i in prange(len(rows)):
        out[i] = _draw(logits[rows[i]], temperature[i], top_k[i], top_p[i], min_p[i], keys[i])
