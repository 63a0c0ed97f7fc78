"""Quantises the inputs of a matrix product whose weights are int8, with one scale for each row.

A language model's activations have a few huge values, which would leave the others little precision. With
`--quantize int8` the activations therefore get 16 bits. With `--quantize w8a8` they get 8 bits, but each 64 of them are
first rotated by a Hadamard matrix, as in QuaRot, which spreads a huge value over all 64. The weights are rotated the
other way, so the product is the same.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import prange
from numba.extending import intrinsic

from engine.kernels.cpu.arrays import aligned_matrix
from engine.kernels.cpu.jit import Array, compiled, inlined, parallel
from engine.kernels.cpu.numba_internals import emit_llvm_call
from engine.kernels.cpu.simd import (
    INT8,
    INT32,
    LANES,
    VectorType,
    emit_shuffle,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store,
)

INT8_MAX = 127
_INT16_MAX = 32767
SMALLEST_SCALE = 1e-30
"""The scale of a row of zeros, which must not be zero itself."""
ROTATED_INPUTS = 4 * LANES
"""How many adjacent inputs are rotated together."""

_INT8S = ir.VectorType(INT8, LANES)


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
def quantize_to_int16(x: Array) -> tuple[Array, Array]:
    """Turn [rows, inputs] floats into [rows, inputs / 2] pairs of int16s, each pair an int32, and their scales."""
    rows, inputs = x.shape
    # If the inputs are odd in number, the last pair's second half is never written. Its weights are zero.
    quantized = np.empty((rows, inputs + inputs % 2), np.int16)
    scales = np.zeros((rows, 2), np.float32)
    for row in prange(rows):
        source = x[row]
        target = quantized[row]
        largest, total = _max_and_sum_of_magnitudes(source)
        scale_to_fit_int16 = largest / _INT16_MAX
        # This keeps a sum of products within an int32, whichever way each input is rounded.
        scale_to_fit_int32 = total / (2**31 / (INT8_MAX + 1) - inputs)
        scales[row, 0] = max(scale_to_fit_int16, scale_to_fit_int32, SMALLEST_SCALE)
        factor = np.float32(1) / scales[row, 0]
        for column in range(inputs):
            target[column] = np.int32(np.rint(source[column] * factor))
    return quantized.view(np.int32), scales


@intrinsic
def _rotate_lanes(typing_context: Any, vector_type: Any) -> Any:
    """Multiply a vector by the Hadamard matrix of its size, with the butterflies of the fast transform."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (vector,) = args
        distance = 1
        while distance < LANES:
            partners = emit_shuffle(builder, vector, vector, [lane ^ distance for lane in range(LANES)])
            signs = vector.type([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
            vector = emit_llvm_call(builder, f"fmuladd.v{LANES}f32", vector.type, [vector, signs, partners])
            distance *= 2
        return vector

    return vector_type(vector_type), codegen


@intrinsic
def round_lanes(typing_context: Any, vector_type: Any) -> Any:
    """Round each lane to the nearest whole number."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_llvm_call(builder, f"rint.v{LANES}f32", vector_type.llvm_type, args)

    return vector_type(vector_type), codegen


@intrinsic
def to_int8s(typing_context: Any, vector_type: Any) -> Any:
    """Convert whole numbers from -127 to 127."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (vector,) = args
        return builder.trunc(builder.fptosi(vector, ir.VectorType(INT32, LANES)), _INT8S)

    return VectorType(_INT8S)(vector_type), codegen


@inlined
def rotate_row(source: Array, target: Array) -> None:
    for start in range(0, len(source), ROTATED_INPUTS):
        first = _rotate_lanes(load(source, start))
        second = _rotate_lanes(load(source, start + LANES))
        third = _rotate_lanes(load(source, start + 2 * LANES))
        fourth = _rotate_lanes(load(source, start + 3 * LANES))
        store(target, start, (first + second) + (third + fourth))
        store(target, start + LANES, (first - second) + (third - fourth))
        store(target, start + 2 * LANES, (first + second) - (third + fourth))
        store(target, start + 3 * LANES, (first - second) - (third - fourth))


@compiled
def quantize_to_int8(x: Array, first_row: int, end_row: int, zero_point: int, out: Array, scales: Array) -> None:
    """Rotate and round some rows of `x`, whose width is a multiple of ROTATED_INPUTS, into the int8s of `out`.

    A row's shift undoes what the weights' `zero_point` adds to each of its sums.
    """
    inputs = x.shape[1]
    rotated = aligned_matrix(1, inputs, np.float32)[0]
    for row in range(first_row, end_row):
        rotate_row(x[row], rotated)
        largest, _ = _max_and_sum_of_magnitudes(rotated)
        scale = np.float32(max(largest / INT8_MAX, SMALLEST_SCALE))
        factor = splat(1 / scale)
        totals = splat(0)
        for column in range(0, inputs, LANES):
            rounded = round_lanes(load(rotated, column) * factor)
            store(out[row], column, to_int8s(rounded))
            totals = totals + rounded
        scales[row, 0] = scale
        scales[row, 1] = -zero_point * reduce_sum(totals) * scale
