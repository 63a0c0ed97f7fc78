"""RMSNorm on the CPU, of hidden states and of attention heads."""

import numpy as np
from numba import prange

from engine.kernels.cpu.jit import Array, inlined, parallel
from engine.kernels.cpu.simd import LANES, fma, load, reduce_sum, splat

NormArrays = tuple[Array, float]
"""A norm's weights and its epsilon."""


@inlined
def _normalize_row(x: Array, weight: Array, eps: float, out: Array) -> None:
    vectorized_end = len(x) // LANES * LANES
    sums = splat(0)
    for column in range(0, vectorized_end, LANES):
        vector = load(x, column)
        sums = fma(vector, vector, sums)
    sum_of_squares = reduce_sum(sums)
    for column in range(vectorized_end, len(x)):
        sum_of_squares += x[column] * x[column]
    factor = np.float32(1 / np.sqrt(sum_of_squares / len(x) + eps))
    for column in range(len(x)):
        out[column] = weight[column] * (x[column] * factor)


@parallel
def rms_norm(x: Array, norm: NormArrays) -> Array:
    """Return the normalised rows of `x`, which is [tokens, width]."""
    weight, eps = norm
    out = np.empty_like(x)
    for row in prange(len(x)):
        _normalize_row(x[row], weight, eps, out[row])
    return out


@inlined
def rms_norm_heads(heads: Array, norm: NormArrays) -> None:
    """Normalise the first heads of [tokens, heads, width] in place. The weights have a row for each of those heads."""
    weights, eps = norm
    for token in range(len(heads)):
        for head in range(len(weights)):
            _normalize_row(heads[token, head], weights[head], eps, heads[token, head])
