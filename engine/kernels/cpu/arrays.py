"""Allocates arrays in compiled code that start at a cache line, so that no SIMD vector or AMX row straddles two."""

from typing import Any

import numpy as np

from engine.kernels.cpu.jit import Array, compiled

CACHE_LINE_BYTES = 64


@compiled
def aligned_matrix(rows: int, columns: int, dtype: Any) -> Array:
    """Return an uninitialised [rows, columns] array."""
    size = rows * columns
    memory = np.empty(size + CACHE_LINE_BYTES, dtype)
    start = -np.int64(memory.ctypes.data) % CACHE_LINE_BYTES // memory.itemsize
    return memory[start : start + size].reshape(rows, columns)
