"""Sampling in Triton, without sorting the vocabulary. It gives the same tokens as the reference.

One program samples one row of logits, which it reads TILE_WIDTH tokens at a time. A token's weight is
`exp((logit - max logit) / temperature)`. The tokens whose weights reach a threshold run the exponential race that
`engine.kernels.noise` describes. Floats from 0 to 1 are in the same order as their bits, so thresholds are kept as
bits, in int32s.

Top-p is done by rejection, and needs no search for its threshold. If the race's winner lies in the nucleus, it is the
nucleus's winner too. If not, the race is run again among the tokens that outweigh it. With a top-p of 0.95, one row in
20 runs again.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from engine.kernels.noise import BELOW_ONE, BITS_OF_ONE, MURMUR_FIRST, MURMUR_SECOND

_MURMUR_FIRST = tl.constexpr(MURMUR_FIRST)
_MURMUR_SECOND = tl.constexpr(MURMUR_SECOND)
_BELOW_ONE = tl.constexpr(BELOW_ONE)
_BITS_OF_ONE = tl.constexpr(BITS_OF_ONE)

Pointer: TypeAlias = tl.tensor


@triton.jit
def _murmur_mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * tl.full([], _MURMUR_FIRST, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full([], _MURMUR_SECOND, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _load_weights(
    logits: Pointer, token: tl.tensor, max_logit: tl.tensor, temperature: tl.tensor, VOCAB_SIZE: tl.constexpr
) -> tl.tensor:
    """Return the weights of the given tokens, and zero for those past the end of the vocabulary."""
    scores = tl.load(logits + token, mask=token < VOCAB_SIZE, other=-float("inf")).to(tl.float32)
    return tl.exp((scores - max_logit) / temperature)


@triton.jit
def _first_best_token(scores: tl.tensor, tokens: tl.tensor, VOCAB_SIZE: tl.constexpr) -> tl.tensor:
    """Of the tokens that have the highest score, return the lowest."""
    return tl.min(tl.where(scores == tl.max(scores), tokens, VOCAB_SIZE - 1))


@triton.jit
def _top_k_threshold(
    logits: Pointer,
    max_logit: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return the bits of the k-th highest weight, by bisection. Each pass moves a bound onto an actual weight."""
    low = tl.full([], 0, tl.int32)
    high = tl.full([], _BITS_OF_ONE, tl.int32)
    while low < high:
        middle = (low + high + 1) // 2
        counts = tl.zeros([TILE_WIDTH], tl.int32)
        lowest_kept = tl.full([TILE_WIDTH], _BITS_OF_ONE, tl.int32)
        highest_cut = tl.zeros([TILE_WIDTH], tl.int32)
        for start in range(0, VOCAB_SIZE, TILE_WIDTH):
            token = start + tl.arange(0, TILE_WIDTH)
            bits = _load_weights(logits, token, max_logit, temperature, VOCAB_SIZE).to(tl.int32, bitcast=True)
            is_kept = bits >= middle
            counts += is_kept.to(tl.int32)
            lowest_kept = tl.where(is_kept, tl.minimum(lowest_kept, bits), lowest_kept)
            highest_cut = tl.where(bits < middle, tl.maximum(highest_cut, bits), highest_cut)
        count = tl.sum(counts)
        low = tl.where(count >= top_k, tl.min(lowest_kept), low)
        is_exact = count == top_k
        high = tl.where(count < top_k, tl.max(highest_cut), high)
        high = tl.where(is_exact, low, high)
    return low


@triton.jit
def _kept_mass(
    logits: Pointer,
    max_logit: tl.tensor,
    temperature: tl.tensor,
    threshold: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return the sum of the weights that reach `threshold`."""
    sums = tl.zeros([TILE_WIDTH], tl.float32)
    for start in range(0, VOCAB_SIZE, TILE_WIDTH):
        token = start + tl.arange(0, TILE_WIDTH)
        weights = _load_weights(logits, token, max_logit, temperature, VOCAB_SIZE)
        is_kept = weights.to(tl.int32, bitcast=True) >= threshold
        sums += tl.where(is_kept, weights, 0.0)
    return tl.sum(sums)


@triton.jit
def _exponential_race(
    logits: Pointer,
    max_logit: tl.tensor,
    temperature: tl.tensor,
    threshold: tl.tensor,
    keys: Pointer,
    VOCAB_SIZE: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> tl.tensor:
    """Of the tokens that reach `threshold`, return the one whose weight / exponential variate is highest."""
    first_key = tl.load(keys).to(tl.uint32)
    second_key = tl.load(keys + 1).to(tl.uint32)
    best_scores = tl.zeros([TILE_WIDTH], tl.float32)
    best_tokens = tl.zeros([TILE_WIDTH], tl.int32)
    for start in range(0, VOCAB_SIZE, TILE_WIDTH):
        token = start + tl.arange(0, TILE_WIDTH)
        weights = _load_weights(logits, token, max_logit, temperature, VOCAB_SIZE)
        bits = _murmur_mix(token.to(tl.uint32) ^ first_key)
        bits = _murmur_mix(bits + second_key)
        uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, _BELOW_ONE)
        # The variate is -log(1 - uniform). Its Taylor series is used where the subtraction would round `uniform` away.
        is_small = uniform < 1 / 32
        series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
        variate = tl.where(is_small, series, -tl.log(1 - uniform))
        is_kept = weights.to(tl.int32, bitcast=True) >= threshold
        scores = tl.where(is_kept, weights / variate, 0.0)
        best_tokens = tl.where(scores > best_scores, token, best_tokens)
        best_scores = tl.maximum(best_scores, scores)
    return _first_best_token(best_scores, best_tokens, VOCAB_SIZE)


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
    VOCAB_SIZE: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    """Write a token into `out` for each of `rows`. The arguments from `rows` to `all_keys` are a `SamplingBatch`."""
    index = tl.program_id(0)
    logits = all_logits + tl.load(rows + index) * VOCAB_SIZE
    keys = all_keys + 2 * index

    # The first pass finds the highest logit, and with it the greedy token.
    best_scores = tl.full([TILE_WIDTH], -float("inf"), tl.float32)
    best_tokens = tl.zeros([TILE_WIDTH], tl.int32)
    for start in range(0, VOCAB_SIZE, TILE_WIDTH):
        token = start + tl.arange(0, TILE_WIDTH)
        scores = tl.load(logits + token, mask=token < VOCAB_SIZE, other=-float("inf")).to(tl.float32)
        best_tokens = tl.where(scores > best_scores, token, best_tokens)
        best_scores = tl.maximum(best_scores, scores)
    winner = _first_best_token(best_scores, best_tokens, VOCAB_SIZE)
    max_logit = tl.max(best_scores)

    temperature = tl.load(temperatures + index)
    top_k = tl.load(top_ks + index)
    top_p = tl.load(top_ps + index)
    if temperature > 0:
        top_k_threshold = tl.full([], 0, tl.int32)
        if (top_k > 0) & (top_k < VOCAB_SIZE):
            top_k_threshold = _top_k_threshold(logits, max_logit, temperature, top_k, VOCAB_SIZE, TILE_WIDTH)
        min_p_threshold = tl.load(min_ps + index).to(tl.int32, bitcast=True)
        threshold = tl.maximum(top_k_threshold, min_p_threshold)
        winner = _exponential_race(logits, max_logit, temperature, threshold, keys, VOCAB_SIZE, TILE_WIDTH)
        if top_p < 1:
            nucleus_mass = top_p * _kept_mass(logits, max_logit, temperature, top_k_threshold, VOCAB_SIZE, TILE_WIDTH)
            is_rejected = tl.full([], 1, tl.int1)
            while is_rejected:
                winner_weight = _load_weights(logits, winner, max_logit, temperature, VOCAB_SIZE)
                # The threshold only rises, so this loop ends even if the logits are NaN.
                threshold = tl.maximum(threshold, winner_weight.to(tl.int32, bitcast=True)) + 1
                mass_above = _kept_mass(logits, max_logit, temperature, threshold, VOCAB_SIZE, TILE_WIDTH)
                is_rejected = (mass_above >= nucleus_mass) & (mass_above > 0)
                if is_rejected:
                    winner = _exponential_race(logits, max_logit, temperature, threshold, keys, VOCAB_SIZE, TILE_WIDTH)
    tl.store(out + index, winner)
