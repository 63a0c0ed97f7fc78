"""Converts the float32 inputs of a matrix product into the numbers that the format of its weights multiplies."""

from typing import Any

import numpy as np
from numba import prange, types
from numba.extending import overload

from engine.kernels.cpu import amx, avx2_w8a8
from engine.kernels.cpu.arrays import CACHE_LINE_BYTES, aligned_matrix
from engine.kernels.cpu.bfloat16 import narrow_into
from engine.kernels.cpu.dot_products import VNNI_ZERO_POINT
from engine.kernels.cpu.jit import Array, compiled, parallel
from engine.kernels.cpu.packing import AMX_NDIM
from engine.kernels.cpu.quantize import quantize_to_int8, quantize_to_int16


def prepare_rows(panels: Array, x: Array, threads: int) -> Any:
    """Return `x` in the form that `panels` need, and for each row the scale and the shift that restore its sums.

    Those are [rows, 2], or empty if the rows are not quantised. Only compiled code can call this. numba puts the
    overload below in its place, chosen by the type of `panels`.
    """


@overload(prepare_rows, strict=False)
def _choose_by_format(panels: Any, x: Any, threads: Any) -> Any:
    if panels.dtype == types.int8:
        return lambda panels, x, threads: quantize_to_int16(x)
    if panels.dtype == types.uint8:
        return lambda panels, x, threads: (avx2_w8a8.quantize_to_blocks(x, threads), np.empty((0, 2), np.float32))
    if panels.dtype == types.uint32:
        zero_point = 0 if panels.ndim == AMX_NDIM else VNNI_ZERO_POINT
        return lambda panels, x, threads: _to_int8_quads(x, zero_point, threads)
    if panels.dtype == types.int32:
        return lambda panels, x, threads: (_to_bfloat16_pairs(x), np.empty((0, 2), np.float32))
    return lambda panels, x, threads: (x, np.empty((0, 2), np.float32))


@parallel
def _to_bfloat16_pairs(x: Array) -> Array:
    padded, out = _pad_and_allocate(x, np.int16(0))
    for row in prange(len(x)):
        narrow_into(out[row], padded[row])
    return out.view(np.int32)


@parallel
def _to_int8_quads(x: Array, zero_point: int, threads: int) -> tuple[Array, Array]:
    rows = len(x)
    padded, out = _pad_and_allocate(x, np.int8(0))
    scales = np.empty((rows, 2), np.float32)
    for thread in prange(threads):
        first_row = rows * np.int64(thread) // threads
        end_row = rows * np.int64(thread + 1) // threads
        quantize_to_int8(padded, first_row, end_row, zero_point, out, scales)
    return out.view(np.int32), scales


@compiled
def _pad_and_allocate(x: Array, like: Any) -> tuple[Array, Array]:
    """Pad the rows of `x` with zeros, so that they fill whole cache lines as numbers `like` this one, and make room.

    The room has whole AMX tiles of rows. Each takes an odd number of lines, which spreads them over the cache's sets.
    """
    rows, inputs = x.shape
    example = np.full(1, like)
    line_items = CACHE_LINE_BYTES // example.itemsize
    lines = -(-inputs // line_items)
    room = aligned_matrix(rows + -rows % amx.TILE_ROWS, (lines | 1) * line_items, example.dtype)
    if inputs == lines * line_items:
        return x, room
    padded = np.zeros((rows, lines * line_items), np.float32)
    for row in range(rows):
        for column in range(inputs):
            padded[row, column] = x[row, column]
    return padded, room
