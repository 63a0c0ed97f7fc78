"""Quantises the inputs of a matrix product to int16, when its weights are int8.

Activations get 16 bits, so that the few huge ones in a language model cost the others no precision.
"""

from typing import Any

import numpy as np
from numba import prange, types
from numba.extending import overload

from engine.kernels.cpu.jit import Array, inlined, parallel
from engine.kernels.cpu.simd import LANES, load, maximum, reduce_max, reduce_sum, splat

INT8_MAX = 127
_INT16_MAX = 32767
SMALLEST_SCALE = 1e-30
"""The scale of a row of zeros, which must not be zero itself."""


@inlined
def _max_and_sum_of_magnitudes(row: Array) -> tuple[float, float]:
    vectorized_end = len(row) // LANES * LANES
    maxima = splat(0)
    sums = splat(0)
    for column in range(0, vectorized_end, LANES):
        vector = load(row, column)
        magnitudes = maximum(vector, splat(0) - vector)
        maxima = maximum(maxima, magnitudes)
        sums = sums + magnitudes
    largest = reduce_max(maxima)
    total = reduce_sum(sums)
    for column in range(vectorized_end, len(row)):
        largest = max(largest, abs(row[column]))
        total = total + abs(row[column])
    return largest, total


@parallel
def _quantize_rows(x: Array) -> tuple[Array, Array]:
    """Turn [rows, inputs] floats into [rows, inputs / 2] pairs of int16s, each pair an int32, and [rows] scales."""
    rows, inputs = x.shape
    # If the inputs are odd in number, the last pair's second half is never written. Its weights are zero.
    quantized = np.empty((rows, inputs + inputs % 2), np.int16)
    scales = np.empty(rows, np.float32)
    for row in prange(rows):
        source = x[row]
        target = quantized[row]
        largest, total = _max_and_sum_of_magnitudes(source)
        scale_to_fit_int16 = largest / _INT16_MAX
        # This keeps a sum of products within an int32, whichever way each input is rounded.
        scale_to_fit_int32 = total / (2**31 / (INT8_MAX + 1) - inputs)
        scales[row] = max(scale_to_fit_int16, scale_to_fit_int32, SMALLEST_SCALE)
        factor = np.float32(1) / scales[row]
        for column in range(inputs):
            target[column] = np.int32(np.rint(source[column] * factor))
    return quantized.view(np.int32), scales


def quantize_if_needed(panels: Array, x: Array) -> Any:
    """Return `x` in the form that the packed weights `panels` need, and its rows' scales, which are empty for floats.

    Only compiled code can call this. numba puts the overload below in its place, chosen by the type of `panels`.
    """


@overload(quantize_if_needed, strict=False)
def _choose_by_weight_type(panels: Any, x: Any) -> Any:
    if panels.dtype == types.int8:
        return lambda panels, x: _quantize_rows(x)
    return lambda panels, x: (x, np.empty(0, np.float32))
