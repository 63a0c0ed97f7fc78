"""Sampling without a sort, one program a row. It gives the reference's tokens: see `engine.kernels.noise`.

Top-p needs no threshold. If the race's winner lies in the nucleus, it is the nucleus's winner too; if
not, the race is run again among the tokens above it. With a top-p of 0.95, one row in 20 runs again.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from engine.kernels.noise import BELOW_ONE, MIX_FIRST, MIX_SECOND

_MIX_FIRST, _MIX_SECOND, _BELOW_ONE = tl.constexpr(MIX_FIRST), tl.constexpr(MIX_SECOND), tl.constexpr(BELOW_ONE)
_BITS_OF_ONE = tl.constexpr(0x3F800000)

Pointer: TypeAlias = tl.tensor


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * tl.full([], _MIX_FIRST, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full([], _MIX_SECOND, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _weights(logits: Pointer, token: tl.tensor, peak: tl.tensor, heat: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.exp((tl.load(logits + token, mask=token < VOCAB, other=-float("inf")).to(tl.float32) - peak) / heat)


@triton.jit
def _best(scores: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """The first token with the highest score."""
    return tl.min(tl.where(scores == tl.max(scores), tokens, VOCAB - 1))


@triton.jit
def _top_k_floor(
    logits: Pointer, peak: tl.tensor, heat: tl.tensor, top_k: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """The k-th weight. Floats from 0 to 1 are in the order of their bits; each pass moves a bound onto a weight."""
    low, high = tl.full([], 0, tl.int32), tl.full([], _BITS_OF_ONE, tl.int32)
    while low < high:
        middle = (low + high + 1) // 2
        counts = tl.zeros([LANES], tl.int32)
        above, below = tl.full([LANES], _BITS_OF_ONE, tl.int32), tl.zeros([LANES], tl.int32)
        for start in range(0, VOCAB, LANES):
            bits = _weights(logits, start + tl.arange(0, LANES), peak, heat, VOCAB).to(tl.int32, bitcast=True)
            counts += (bits >= middle).to(tl.int32)
            above = tl.where(bits >= middle, tl.minimum(above, bits), above)
            below = tl.where(bits < middle, tl.maximum(below, bits), below)
        count = tl.sum(counts)
        low = tl.where(count >= top_k, tl.min(above), low)
        high = tl.where(count == top_k, low, tl.where(count < top_k, tl.max(below), high))
    return low


@triton.jit
def _mass(
    logits: Pointer, peak: tl.tensor, heat: tl.tensor, floor: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    sums = tl.zeros([LANES], tl.float32)
    for start in range(0, VOCAB, LANES):
        weights = _weights(logits, start + tl.arange(0, LANES), peak, heat, VOCAB)
        sums += tl.where(weights.to(tl.int32, bitcast=True) >= floor, weights, 0.0)
    return tl.sum(sums)


@triton.jit
def _race(
    logits: Pointer,
    peak: tl.tensor,
    heat: tl.tensor,
    floor: tl.tensor,
    keys: Pointer,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    first_key, second_key = tl.load(keys).to(tl.uint32), tl.load(keys + 1).to(tl.uint32)
    best, winners = tl.zeros([LANES], tl.float32), tl.zeros([LANES], tl.int32)
    for start in range(0, VOCAB, LANES):
        token = start + tl.arange(0, LANES)
        weights = _weights(logits, token, peak, heat, VOCAB)
        bits = _mix(_mix(token.to(tl.uint32) ^ first_key) + second_key)
        u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, _BELOW_ONE)
        # -log(1 - u), by its series where 1 - u would round u away.
        variate = tl.where(u < 1 / 32, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(1 - u))
        scores = tl.where(weights.to(tl.int32, bitcast=True) >= floor, weights / variate, 0.0)
        winners = tl.where(scores > best, token, winners)
        best = tl.maximum(best, scores)
    return _best(best, winners, VOCAB)


@triton.jit
def sample(
    all_logits: Pointer,
    rows: Pointer,
    temperatures: Pointer,
    top_ks: Pointer,
    top_ps: Pointer,
    min_ps: Pointer,
    all_keys: Pointer,
    out: Pointer,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A floor is the bits of the lowest weight that is kept."""
    index = tl.program_id(0)
    logits, keys = all_logits + tl.load(rows + index) * VOCAB, all_keys + 2 * index
    peaks, places = tl.full([LANES], -float("inf"), tl.float32), tl.zeros([LANES], tl.int32)
    for start in range(0, VOCAB, LANES):
        token = start + tl.arange(0, LANES)
        scores = tl.load(logits + token, mask=token < VOCAB, other=-float("inf")).to(tl.float32)
        places = tl.where(scores > peaks, token, places)
        peaks = tl.maximum(peaks, scores)
    winner, peak = _best(peaks, places, VOCAB), tl.max(peaks)

    heat, top_k, top_p = tl.load(temperatures + index), tl.load(top_ks + index), tl.load(top_ps + index)
    if heat > 0:
        floor = tl.full([], 0, tl.int32)
        if (top_k > 0) & (top_k < VOCAB):
            floor = _top_k_floor(logits, peak, heat, top_k, VOCAB, LANES)
        top_k_floor, floor = floor, tl.maximum(floor, tl.load(min_ps + index).to(tl.int32, bitcast=True))
        winner = _race(logits, peak, heat, floor, keys, VOCAB, LANES)
        if top_p < 1:
            nucleus = top_p * _mass(logits, peak, heat, top_k_floor, VOCAB, LANES)
            outside = tl.full([], 1, tl.int1)
            while outside:
                # The floor only rises, so this ends even if the logits are not numbers.
                floor = tl.maximum(floor, _weights(logits, winner, peak, heat, VOCAB).to(tl.int32, bitcast=True)) + 1
                ahead = _mass(logits, peak, heat, floor, VOCAB, LANES)
                outside = (ahead >= nucleus) & (ahead > 0)
                if outside:
                    winner = _race(logits, peak, heat, floor, keys, VOCAB, LANES)
    tl.store(out + index, winner)
