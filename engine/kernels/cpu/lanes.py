"""A numba type for 16 floats side by side, which LLVM maps to the processor's own vector registers.

numba vectorises simple loops by itself, but will not keep a tile of sums in registers.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

Array = Any
LANES = 16
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(ir.IntType(32), LANES)
_PAIRS = ir.VectorType(ir.IntType(32), LANES // 2)

compiled: Callable[..., Any] = njit(cache=True, nogil=True, error_model="numpy")


def kernel(*signatures: str) -> Any:
    """Compile a function with a `prange` now, or load it from numba's cache."""
    return njit(list(signatures), cache=True, nogil=True, parallel=True, error_model="numpy")


class _Lanes(types.Type):  # type: ignore[misc]
    pass


_lanes = _Lanes("lanes")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _address(context: Any, builder: Any, signature: Any, args: Any, kind: Any = _FLOATS) -> Any:
    """An offset counts items from the start of the array's memory. Nothing checks the bounds."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), kind.as_pointer())


def _call(builder: Any, name: str, result: Any, *args: Any, flags: tuple[str, ...] = ()) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32")
    return builder.call(function, args, fastmath=flags)


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """16 floats. An int16 array holds bfloat16s, in the order 0, 8, 1, 9 ..., which widens in two steps."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if array.dtype == types.float32:
            return builder.load(_address(context, builder, signature, args), align=4)
        pairs = builder.load(_address(context, builder, signature, args, _PAIRS), align=4)
        low = builder.shl(pairs, _PAIRS([16] * _PAIRS.count))
        high = builder.and_(pairs, _PAIRS([-1 << 16] * _PAIRS.count))
        return builder.bitcast(builder.shuffle_vector(low, high, _INTS(list(range(LANES)))), _FLOATS)

    return _lanes(array, types.intp), build


@intrinsic
def scalar(_: Any, array: Any, offset: Any) -> Any:
    """One float, without the test for a negative index."""
    return types.float32(array, types.intp), lambda c, b, s, a: b.load(_address(c, b, s, a, ir.FloatType()))


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start to bring a line into the L2 cache. It is only a hint, so any offset is safe."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, number = _address(context, builder, signature, args, ir.IntType(8)), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, number, number, number])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, number(0), number(2), number(1)])

    return types.void(array, types.intp), build


@intrinsic
def store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args), align=4)

    return types.void(array, types.intp, _lanes), build


@intrinsic
def splat(_: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(_FLOATS(ir.Undefined), args[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, _INTS(None))

    return _lanes(types.float32), build


@intrinsic
def fma(_: Any, left: Any, right: Any, addend: Any) -> Any:
    return _lanes(_lanes, _lanes, _lanes), lambda c, b, s, args: _call(b, "fmuladd", _FLOATS, *args)


@intrinsic
def maximum(_: Any, left: Any, right: Any) -> Any:
    return _lanes(_lanes, _lanes), lambda c, b, s, args: b.select(b.fcmp_ordered(">", *args), *args)


@intrinsic
def where_at_least(_: Any, left: Any, right: Any, value: Any) -> Any:
    """`value` where `left >= right`, and zero elsewhere."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">=", args[0], args[1]), args[2], _FLOATS(None))

    return _lanes(_lanes, _lanes, _lanes), build


@intrinsic
def largest(_: Any, value: Any) -> Any:
    return types.float32(_lanes), lambda c, b, s, args: _call(b, "vector.reduce.fmax", ir.FloatType(), *args)


@intrinsic
def total(_: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "vector.reduce.fadd", ir.FloatType(), ir.FloatType()(0), *args, flags=("reassoc",))

    return types.float32(_lanes), build


def _define(operation: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        return _lanes(_lanes, _lanes), lambda c, b, s, args: getattr(b, instruction)(*args)

    overload(operation)(lambda x, y: (lambda x, y: apply(x, y)) if x == y == _lanes else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


@intrinsic
def exp(_: Any, value: Any) -> Any:
    """Accurate to a few units in the last place. Below -87 it is zero, and above 88 it stays finite."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def constant(number: float) -> Any:
            return _FLOATS([number] * LANES)

        def multiply_add(*operands: Any) -> Any:
            return _call(builder, "fmuladd", _FLOATS, *operands)

        vanishes = builder.fcmp_ordered("<", args[0], constant(-87.0))
        x = builder.select(vanishes, constant(0.0), args[0])
        x = builder.select(builder.fcmp_ordered(">", x, constant(88.0)), constant(88.0), x)
        # exp(x) = 2**k * exp(r), with r = x - k ln 2. ln 2 has two parts, so that the first product is exact.
        k = _call(builder, "rint", _FLOATS, builder.fmul(x, constant(1 / math.log(2))))
        r = multiply_add(k, constant(355 / 512 - math.log(2)), multiply_add(k, constant(-355 / 512), x))
        series = constant(1 / math.factorial(7))
        for power in reversed(range(7)):
            series = multiply_add(series, r, constant(1 / math.factorial(power)))
        exponent = builder.shl(builder.add(builder.fptosi(k, _INTS), _INTS([127] * LANES)), _INTS([23] * LANES))
        return builder.select(vanishes, constant(0.0), builder.fmul(series, builder.bitcast(exponent, _FLOATS)))

    return _lanes(_lanes), build
