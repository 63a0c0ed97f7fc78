"""Norms and activations, each in one pass over a row."""

import numpy as np
from numba import prange

from engine.kernels.cpu.lanes import LANES, Array, exp, fma, inlined, load, parallel, splat, store, total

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


@inlined
def add_rows(x: Array, more: Array) -> None:
    for row in range(len(x)):
        for column in range(x.shape[1]):
            x[row, column] += more[row, column]


@parallel
def gated_silu(gate_and_up: Array) -> Array:
    width = gate_and_up.shape[1] // 2
    whole, out = width // LANES * LANES, np.empty((len(gate_and_up), width), np.float32)
    for row in prange(len(out)):
        source, target = gate_and_up[row], out[row]
        for column in range(0, whole, LANES):
            gates = load(source, column)
            store(target, column, gates / (splat(1) + exp(splat(0) - gates)) * load(source, width + column))
        for column in range(whole, width):
            target[column] = source[column] / (1 + np.exp(-source[column])) * source[width + column]
    return out
