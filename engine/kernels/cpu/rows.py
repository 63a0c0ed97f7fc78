"""Norms, each in one pass over a row."""

import numpy as np
from numba import prange

from engine.kernels.cpu.lanes import LANES, Array, fma, inlined, load, parallel, splat, total

Norm = tuple[Array, float]
"""Weights, and epsilon."""


@inlined
def _norm_row(x: Array, weight: Array, eps: float, out: Array) -> None:
    whole = len(x) // LANES * LANES
    sums = splat(0)
    for column in range(0, whole, LANES):
        sums = fma(load(x, column), load(x, column), sums)
    squares = total(sums)
    for column in range(whole, len(x)):
        squares += x[column] * x[column]
    factor = np.float32(1 / np.sqrt(squares / len(x) + eps))
    for column in range(len(x)):
        out[column] = weight[column] * (x[column] * factor)


@parallel
def rms_norm(x: Array, norm: Norm) -> Array:
    (weight, eps), out = norm, np.empty_like(x)
    for row in prange(len(x)):
        _norm_row(x[row], weight, eps, out[row])
    return out


@inlined
def norm_heads(heads: Array, norm: Norm) -> None:
    """In place, the first heads of each token: as many as the weights have rows."""
    weights, eps = norm
    for token in range(len(heads)):
        for head in range(len(weights)):
            _norm_row(heads[token, head], weights[head], eps, heads[token, head])
