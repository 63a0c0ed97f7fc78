"""Register tiles: the inner step of every matrix product on the CPU, attention's included.

This is the micro-kernel of BLIS. A tile of TILE_HEIGHT x WIDE sums (BLIS's MR x NR) stays in registers, and each step
adds a rank-1 update to it: a column of inputs times a row of weights.

A tile is a tuple of up to TILE_HEIGHT rows, and a row takes two of the processor's vector registers. With two more for
the row of weights and one for an input, a full tile fills the 16 registers of AVX2.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from engine.kernels.cpu.jit import inlined
from engine.kernels.cpu.numba_internals import cpu_has, emit_llvm_call, emit_pointer, extend_symbol_name
from engine.kernels.cpu.simd import FLOAT32, INT32, VectorType, emit_broadcast

_HAS_AVX2 = cpu_has("avx2")
_HAS_AVX512 = cpu_has("avx512bw")

TILE_HEIGHT = 6
"""The most rows that a tile has."""
WIDE = 32 if _HAS_AVX512 else 16
"""The numbers in a row of a tile."""

Tile = Any

_HALF_ROW = WIDE // 2
_INT8 = ir.IntType(8)
_INT16 = ir.IntType(16)
_FLOATS = ir.VectorType(FLOAT32, WIDE)
_INTS = ir.VectorType(INT32, WIDE)
_float_row = VectorType(_FLOATS)
_int_row = VectorType(_INTS)


def for_any_height(micro_kernel: Callable[..., None]) -> Any:
    """Compile `micro_kernel(tile, ...)` once for each height of tile, since registers cannot be indexed at run time.

    The result is called as `(height, row, ...)`. It passes on a tile of `height` copies of `row`, or of TILE_HEIGHT
    copies if that is fewer, followed by the other arguments.
    """
    micro_kernel = inlined(micro_kernel)

    def dispatch(height: int, row: Any, *arguments: Any) -> None:
        if height >= 6:
            micro_kernel((row, row, row, row, row, row), *arguments)
        elif height == 5:
            micro_kernel((row, row, row, row, row), *arguments)
        elif height == 4:
            micro_kernel((row, row, row, row), *arguments)
        elif height == 3:
            micro_kernel((row, row, row), *arguments)
        elif height == 2:
            micro_kernel((row, row), *arguments)
        else:
            micro_kernel((row,), *arguments)

    extend_symbol_name(dispatch, micro_kernel.__name__)
    return inlined(dispatch)


@intrinsic
def zero_row(typing_context: Any, array_type: Any) -> Any:
    """`zero_row(array)` is a row of zeros in which to sum products with `array`: floats for float32, else int32s."""
    row_type = _float_row if array_type.dtype == types.float32 else _int_row

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return row_type.llvm_type(None)

    return row_type(array_type), codegen


@intrinsic
def load_row(typing_context: Any, array_type: Any, offset: Any) -> Any:
    """`load_row(array, offset)` reads one row of a tile. What it reads depends on the array's type:

    - From float32, it reads WIDE floats.
    - From int8, it reads WIDE pairs, and widens each to two int16s in an int32 lane.
    - From int16, it reads WIDE bfloat16s, and widens them to floats. The row's two halves are interleaved in memory,
      so that one shift widens the first half and one mask the second.
    """

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, offset = args

        def read(item_type: Any, count: int) -> Any:
            pointer = emit_pointer(context, builder, array_type, array, offset, ir.VectorType(item_type, count))
            return builder.load(pointer, align=4)

        if array_type.dtype == types.float32:
            return read(FLOAT32, WIDE)
        if array_type.dtype == types.int8:
            int16s = builder.sext(read(_INT8, 2 * WIDE), ir.VectorType(_INT16, 2 * WIDE))
            return builder.bitcast(int16s, _INTS)
        pairs = read(INT32, _HALF_ROW)
        first_half = builder.shl(pairs, pairs.type([16] * _HALF_ROW))
        second_half = builder.and_(pairs, pairs.type([-1 << 16] * _HALF_ROW))
        return builder.bitcast(_emit_shuffle(builder, first_half, second_half, range(WIDE)), _FLOATS)

    row_type = _int_row if array_type.dtype == types.int8 else _float_row
    return row_type(array_type, types.intp), codegen


@intrinsic
def join_row(typing_context: Any, first: Any, second: Any) -> Any:
    """Return a row made of two SIMD vectors, or of the first alone if that fills it."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first, second = args
        return _emit_shuffle(builder, first, second, range(WIDE))

    return _float_row(first, second), codegen


@intrinsic
def scale_row(typing_context: Any, row_type: Any, factor: Any) -> Any:
    """`scale_row(row, factor)` is `row * factor` in floats, whether the row holds floats or int32s."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        row, factor = args
        if row_type == _int_row:
            row = builder.sitofp(row, _FLOATS)
        return builder.fmul(row, emit_broadcast(builder, factor, WIDE))

    return _float_row(row_type, types.float32), codegen


@intrinsic
def rank1_update(typing_context: Any, tile_type: Any, inputs_type: Any, offset: Any, stride: Any, row_type: Any) -> Any:
    """`rank1_update(tile, inputs, offset, stride, row)` is the tile with `inputs[offset + i * stride] * row` added to
    each row i.

    With int32s, each input and each lane of `row` is a pair of int16s, and their dot product is added.
    """

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        tile, inputs, offset, stride, row = args
        for index in range(len(tile_type)):
            pointer = emit_pointer(context, builder, inputs_type, inputs, offset, row_type.llvm_type.element)
            factors = emit_broadcast(builder, builder.load(pointer), WIDE)
            sums = builder.extract_value(tile, index)
            if row_type == _float_row:
                sums = emit_llvm_call(builder, f"fmuladd.v{WIDE}f32", _FLOATS, [factors, row, sums])
            else:
                sums = builder.add(sums, _emit_pair_dot_products(builder, factors, row))
            tile = builder.insert_value(tile, sums, index)
            offset = builder.add(offset, stride)
        return tile

    return tile_type(tile_type, inputs_type, types.intp, types.intp, row_type), codegen


def _emit_pair_dot_products(builder: Any, left: Any, right: Any) -> Any:
    """Emit the dot product of two pairs of int16s in each lane. x86's `pmaddwd` does it at twice the rate of floats."""
    if not _HAS_AVX2:
        return _emit_portable_pair_dot_products(builder, left, right)
    instruction = "x86.avx512.pmaddw.d.512" if _HAS_AVX512 else "x86.avx2.pmadd.wd"
    register_of_int16s = ir.VectorType(_INT16, WIDE)
    register_of_int32s = ir.VectorType(INT32, _HALF_ROW)

    def emit_half(lanes: range) -> Any:
        left_half = builder.bitcast(_emit_shuffle(builder, left, left, lanes), register_of_int16s)
        right_half = builder.bitcast(_emit_shuffle(builder, right, right, lanes), register_of_int16s)
        return emit_llvm_call(builder, instruction, register_of_int32s, [left_half, right_half])

    first_half = emit_half(range(_HALF_ROW))
    second_half = emit_half(range(_HALF_ROW, WIDE))
    return _emit_shuffle(builder, first_half, second_half, range(WIDE))


def _emit_portable_pair_dot_products(builder: Any, left: Any, right: Any) -> Any:
    sixteen = _INTS([16] * WIDE)

    def low_int16s(pairs: Any) -> Any:
        return builder.ashr(builder.shl(pairs, sixteen), sixteen)

    def high_int16s(pairs: Any) -> Any:
        return builder.ashr(pairs, sixteen)

    low_products = builder.mul(low_int16s(left), low_int16s(right))
    high_products = builder.mul(high_int16s(left), high_int16s(right))
    return builder.add(low_products, high_products)


def _emit_shuffle(builder: Any, first: Any, second: Any, lanes: range) -> Any:
    """Emit the given lanes of `first` and `second` laid end to end."""
    lane_numbers = ir.VectorType(INT32, len(lanes))(list(lanes))
    return builder.shuffle_vector(first, second, lane_numbers)
