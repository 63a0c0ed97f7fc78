"""Atomic counters, from which threads claim the numbers of their next tasks."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from engine.kernels.cpu.jit import Array, compiled
from engine.kernels.cpu.numba_internals import emit_pointer

_INT64 = ir.IntType(64)
_INT64S_PER_CACHE_LINE = 8


@compiled
def new_counters(count: int) -> Array:
    """Make `count` counters at zero. Each has a cache line of its own, so that threads do not fight over lines."""
    return np.zeros((count, _INT64S_PER_CACHE_LINE), np.int64)


@intrinsic
def claim_task(typing_context: Any, counters: Any, index: Any) -> Any:
    """Add one to the counter at `index`, and return the value that it had.

    Never call this in the body of a `prange` itself, where numba may take it for a constant.
    """

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, index = args
        offset = builder.mul(index, _INT64(_INT64S_PER_CACHE_LINE))
        counter = emit_pointer(context, builder, counters, array, offset, _INT64)
        return builder.atomic_rmw("add", counter, _INT64(1), "monotonic")

    return types.int64(counters, types.intp), codegen
