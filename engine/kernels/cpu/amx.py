"""The instructions of AMX, Intel's matrix unit, for compiled code. Call `processor.enable_amx` before running any.

AMX has eight tile registers, each of up to 16 rows of 64 bytes. One instruction adds the product of two tiles to a
third, whose rows are 16 sums of 32 bits. A row of the left tile has 32 bfloat16s or 64 int8s. In the right tile, each
32-bit lane has the two or four weights that one sum needs from adjacent inputs.

The number of a tile register must be a constant.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from engine.kernels.cpu.jit import Array, compiled, inlined
from engine.kernels.cpu.numba_internals import emit_llvm_call, emit_pointer
from engine.kernels.cpu.simd import INT8

TILE_ROWS = 16
ROW_BYTES = 64

# This is the layout of the 64 bytes that `ldtilecfg` reads.
_CONFIG_BYTES = 64
_PALETTE = 1
_FIRST_ROW_BYTES = 16  # Each register has two bytes from here on.
_FIRST_ROW_COUNT = 48


@compiled
def new_config() -> Array:
    """Return a configuration in which no register has a shape yet."""
    config = np.zeros(_CONFIG_BYTES, np.uint8)
    config[0] = _PALETTE
    return config


@inlined
def set_shape(config: Array, first_register: int, last_register: int, rows: int, row_bytes: int) -> None:
    for register in range(first_register, last_register + 1):
        config[_FIRST_ROW_BYTES + 2 * register] = row_bytes
        config[_FIRST_ROW_COUNT + register] = rows


def _emit(builder: Any, instruction: str, *arguments: Any) -> None:
    emit_llvm_call(builder, f"x86.{instruction}", ir.VoidType(), arguments)


def _are_constants(*registers: Any) -> bool:
    return all(isinstance(register, types.IntegerLiteral) for register in registers)


@intrinsic
def configure(typing_context: Any, config_type: Any) -> Any:
    """`configure(config)` gives this thread's registers their shapes, and fills them with zeros."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        (config,) = args
        start = context.get_constant(types.intp, 0)
        _emit(builder, "ldtilecfg", emit_pointer(context, builder, config_type, config, start, INT8))

    return types.void(config_type), codegen


@intrinsic
def release(typing_context: Any) -> Any:
    """Tell the processor that the registers are free, so that Linux need not save them when it switches threads."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _emit(builder, "tilerelease")

    return types.void(), codegen


@intrinsic(prefer_literal=True)
def zero(typing_context: Any, register: Any) -> Any:
    if not _are_constants(register):
        return None

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _emit(builder, "tilezero", INT8(register.literal_value))

    return types.void(register), codegen


def _define_transfer(instruction: str) -> Any:
    @intrinsic(prefer_literal=True)
    def transfer(typing_context: Any, register: Any, array_type: Any, offset: Any, stride: Any) -> Any:
        if not _are_constants(register):
            return None

        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
            _, array, offset, stride = args
            first_row = emit_pointer(context, builder, array_type, array, offset, INT8)
            stride_bytes = builder.mul(stride, stride.type(array_type.dtype.bitwidth // INT8.width))
            _emit(builder, instruction, INT8(register.literal_value), first_row, stride_bytes)

        return types.void(register, array_type, types.intp, types.intp), codegen

    return transfer


load = _define_transfer("tileloadd64")
"""`load(register, array, offset, stride)` reads a tile whose rows are `stride` items apart."""
load_once = _define_transfer("tileloaddt164")
"""Like `load`, with the hint that the tile should not push other data out of the L1 cache."""
store = _define_transfer("tilestored64")
"""`store(register, array, offset, stride)` writes a tile."""


@intrinsic(prefer_literal=True)
def multiply(typing_context: Any, sums: Any, left: Any, right: Any, like: Any) -> Any:
    """`multiply(sums, left, right, like)` adds the product of two registers to a third.

    `like` is the array that the right register was read from. Its uint32s are int8s, and its int32s are bfloat16s.
    """
    if not _are_constants(sums, left, right):
        return None
    instruction = "tdpbssd" if like.dtype == types.uint32 else "tdpbf16ps"

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _emit(builder, instruction, *(INT8(register.literal_value) for register in (sums, left, right)))

    return types.void(sums, left, right, like), codegen
