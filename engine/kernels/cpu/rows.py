"""Norms and activations, each in one pass over a row."""

import numpy as np
from numba import prange

from engine.kernels.cpu.lanes import LANES, Array, exp, fma, kernel, load, splat, store, total


@kernel("void(f4[:,::1], f4[:,::1], f4[::1], f4, f4[:,::1])")
def rms_norm(x: Array, add: Array, weight: Array, eps: float, out: Array) -> None:
    """Adds `add` to `x` first, unless it is empty."""
    width = x.shape[1]
    whole = width // LANES * LANES
    for row in prange(x.shape[0]):
        if len(add):
            for column in range(width):
                x[row, column] += add[row, column]
        sums = splat(0)
        for column in range(0, whole, LANES):
            part = load(x[row], column)
            sums = fma(part, part, sums)
        squares = total(sums)
        for column in range(whole, width):
            squares += x[row, column] * x[row, column]
        factor = np.float32(1 / np.sqrt(squares / width + eps))
        for column in range(width):
            out[row, column] = weight[column] * (x[row, column] * factor)


@kernel("void(f4[:,::1], f4[:,::1])")
def gated_silu(gate_and_up: Array, out: Array) -> None:
    width = out.shape[1]
    whole = width // LANES * LANES
    for row in prange(out.shape[0]):
        source, target = gate_and_up[row], out[row]
        for column in range(0, whole, LANES):
            gates = load(source, column)
            store(target, column, gates / (splat(1) + exp(splat(0) - gates)) * load(source, width + column))
        for column in range(whole, width):
            target[column] = source[column] / (1 + np.exp(-source[column])) * source[width + column]
