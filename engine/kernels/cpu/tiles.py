"""The inner step of every product: a tile of sums that stays in registers.

A tile is a tuple of up to ROWS rows, and a row is WIDE numbers: two of the processor's vector registers.
With two more for the weights and one for an input, that fills AVX2's 16.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from engine.kernels.cpu.lanes import LANES, Lanes, address, broadcast, call, inlined

_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
ROWS, WIDE = 6, 32 if "+avx512bw" in _FEATURES else 16

Tile = Any
_HALF = WIDE // 2
_FLOAT, _INT, _SHORT = ir.FloatType(), ir.IntType(32), ir.IntType(16)
_FLOATS, _INTS = ir.VectorType(_FLOAT, WIDE), ir.VectorType(_INT, WIDE)
_floats, _ints = Lanes(_FLOATS), Lanes(_INTS)


def for_any_height(work: Callable[..., None]) -> Any:
    """Compile `work(tile, *arguments)` for each height. The result takes a height, a first row, and the arguments."""
    work = inlined(work)

    def choose(height: int, row: Any, *arguments: Any) -> None:
        if height >= 6:
            work((row, row, row, row, row, row), *arguments)
        elif height == 5:
            work((row, row, row, row, row), *arguments)
        elif height == 4:
            work((row, row, row, row), *arguments)
        elif height == 3:
            work((row, row, row), *arguments)
        elif height == 2:
            work((row, row), *arguments)
        else:
            work((row,), *arguments)

    choose.__qualname__ += work.__name__  # numba names the machine code after it.
    return inlined(choose)


@intrinsic
def zeros_like(_: Any, array: Any) -> Any:
    """A row for the sums of products with `array`."""
    row = _floats if array.dtype == types.float32 else _ints
    return row(array), lambda *_: row.vector(None)


@intrinsic
def load_row(_: Any, array: Any, offset: Any) -> Any:
    """WIDE floats, or from an int8 array WIDE pairs, widened to int16s.

    An int16 array holds bfloat16s, the row's two halves taking turns, which widens in two steps.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def read(item: Any, count: int) -> Any:
            return builder.load(address(context, builder, array, args[0], args[1], ir.VectorType(item, count)), align=4)

        if array.dtype == types.float32:
            return read(_FLOAT, WIDE)
        if array.dtype == types.int8:
            return builder.bitcast(builder.sext(read(ir.IntType(8), 2 * WIDE), ir.VectorType(_SHORT, 2 * WIDE)), _INTS)
        pairs = read(_INT, _HALF)
        low, high = builder.shl(pairs, pairs.type([16] * _HALF)), builder.and_(pairs, pairs.type([-1 << 16] * _HALF))
        return builder.bitcast(_pick(builder, low, high, range(WIDE)), _FLOATS)

    return (_ints if array.dtype == types.int8 else _floats)(array, types.intp), build


@intrinsic
def join(_: Any, first: Any, second: Any) -> Any:
    """A row from two vectors of LANES, or from the first if that fills it."""
    return _floats(first, second), lambda c, b, s, args: _pick(b, args[0], args[1], range(WIDE))


@intrinsic
def scaled(_: Any, row: Any, factor: Any) -> Any:
    """Floats, whatever the row holds."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floats = args[0] if row == _floats else builder.sitofp(args[0], _FLOATS)
        return builder.fmul(floats, broadcast(builder, args[1], WIDE))

    return _floats(row, types.float32), build


@intrinsic
def add_products(_: Any, tile: Any, inputs: Any, offset: Any, stride: Any, row: Any) -> Any:
    """The tile, with `inputs[offset + i * stride] * row` added to its row i. An int32 input is a pair of int16s."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums, array, place, step, weights = args
        for index in range(len(tile)):
            item = builder.load(address(context, builder, inputs, array, place, row.vector.element))
            factors, before = broadcast(builder, item, WIDE), builder.extract_value(sums, index)
            if row == _floats:
                after = call(builder, f"fmuladd.v{WIDE}f32", _FLOATS, factors, weights, before)
            else:
                after = builder.add(before, _dot_pairs(builder, factors, weights))
            sums, place = builder.insert_value(sums, after, index), builder.add(place, step)
        return sums

    return tile(tile, inputs, types.intp, types.intp, row), build


def _dot_pairs(builder: Any, left: Any, right: Any) -> Any:
    """x86 has an instruction for it, with twice the rate of float products."""
    if "+avx2" not in _FEATURES:
        sixteen = _INTS([16] * WIDE)
        lows = (builder.ashr(builder.shl(pairs, sixteen), sixteen) for pairs in (left, right))
        return builder.add(builder.mul(*lows), builder.mul(builder.ashr(left, sixteen), builder.ashr(right, sixteen)))
    name = "x86.avx512.pmaddw.d.512" if _HALF == LANES else "x86.avx2.pmadd.wd"
    halves = []
    for part in (range(_HALF), range(_HALF, WIDE)):
        shorts = (builder.bitcast(_pick(builder, x, x, part), ir.VectorType(_SHORT, WIDE)) for x in (left, right))
        halves.append(call(builder, name, ir.VectorType(_INT, _HALF), *shorts))
    return _pick(builder, halves[0], halves[1], range(WIDE))


def _pick(builder: Any, first: Any, second: Any, places: range) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(places))(list(places)))
