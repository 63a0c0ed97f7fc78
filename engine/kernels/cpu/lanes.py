"""A numba type for 16 floats side by side, which LLVM maps to the processor's own vector registers.

numba vectorises simple loops by itself, but will not keep a tile of sums in registers.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

Array = Any
LANES = 16
_LINE = 8  # int64s
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INT = ir.IntType(32)
_INTS = ir.VectorType(_INT, LANES)

Decorator = Callable[..., Any]
compiled: Decorator = njit(nogil=True, error_model="numpy")
inlined: Decorator = njit(nogil=True, error_model="numpy", forceinline=True, _nrt=False)
"""For an inner function that makes no array, and so need not count references."""
parallel: Decorator = njit(nogil=True, error_model="numpy", parallel=True)
cached: Decorator = njit(nogil=True, error_model="numpy", cache=True)
"""For a function that Python calls. Its machine code, with all that it calls, is kept on disk."""


def kernel(signature: str) -> Any:
    """Both `parallel` and `cached`, and compiled for one kind of arguments however their memory happens to lie."""
    return njit(signature, nogil=True, error_model="numpy", parallel=True, cache=True)


class Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, vector: Any) -> None:
        self.vector = vector
        super().__init__(f"lanes({vector})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, lanes.vector)


_lanes = Lanes(_FLOATS)


def address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, kind: Any) -> Any:
    """An offset counts items from the start of the array's memory. Nothing checks the bounds."""
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), kind.as_pointer())


def call(builder: Any, name: str, result: Any, *args: Any, flags: tuple[str, ...] = ()) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), args, fastmath=flags)


def broadcast(builder: Any, item: Any, count: int) -> Any:
    first = builder.insert_element(ir.VectorType(item.type, count)(ir.Undefined), item, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, count)(None))


def _call(builder: Any, name: str, result: Any, *args: Any, flags: tuple[str, ...] = ()) -> Any:
    return call(builder, f"{name}.v{LANES}f32", result, *args, flags=flags)


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    return _lanes(array, types.intp), lambda c, b, s, a: b.load(address(c, b, array, a[0], a[1], _FLOATS), align=4)


@intrinsic
def store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], address(context, builder, array, args[0], args[1], value.vector), align=4)

    return types.void(array, types.intp, value), build


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start to bring a line into the L2 cache. It is only a hint, so any offset is safe."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = address(context, builder, array, args[0], args[1], ir.IntType(8))
        call(builder, "prefetch.p0", ir.VoidType(), line, _INT(0), _INT(2), _INT(1))

    return types.void(array, types.intp), build


@compiled
def counters(count: int) -> Array:
    """For `claim`, each in a cache line of its own."""
    return np.zeros((count, _LINE), np.int64)


@intrinsic
def claim(_: Any, array: Any, index: Any) -> Any:
    """Add one to a counter that threads share, and return what it was.

    Never call it in the body of a `prange` itself, where numba may take it for a constant.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        number = ir.IntType(64)
        counter = address(context, builder, array, args[0], builder.mul(args[1], number(_LINE)), number)
        return builder.atomic_rmw("add", counter, number(1), "monotonic")

    return types.int64(array, types.intp), build


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return _lanes(types.float32), lambda c, b, s, args: broadcast(b, args[0], LANES)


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
def keep_lanes(_: Any, value: Any, low: Any, high: Any, filler: Any) -> Any:
    """`value` in the lanes from `low` to before `high`, and `filler` in the others."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        numbers, (lows, highs, fillers) = _INTS(list(range(LANES))), (broadcast(builder, x, LANES) for x in args[1:])
        kept = builder.and_(builder.icmp_signed(">=", numbers, lows), builder.icmp_signed("<", numbers, highs))
        return builder.select(kept, args[0], fillers)

    return _lanes(_lanes, types.int32, types.int32, types.float32), build


@intrinsic
def largest(_: Any, value: Any) -> Any:
    return types.float32(_lanes), lambda c, b, s, args: _call(
        b, "vector.reduce.fmax", ir.FloatType(), *args, flags=("nnan",)
    )


@intrinsic
def total(_: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "vector.reduce.fadd", ir.FloatType(), ir.FloatType()(0), *args, flags=("reassoc",))

    return types.float32(_lanes), build


def _define(operation: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        return left(left, left), lambda c, b, s, args: getattr(b, instruction)(*args)

    overload(operation)(lambda x, y: (lambda x, y: apply(x, y)) if isinstance(x, Lanes) and x == y else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


def _exp(builder: Any, value: Any) -> Any:
    floats, count = value.type, value.type.count
    ints = ir.VectorType(_INT, count)

    def constant(number: float) -> Any:
        return floats([number] * count)

    def multiply_add(*operands: Any) -> Any:
        return call(builder, f"fmuladd.v{count}f32", floats, *operands)

    vanishes = builder.fcmp_ordered("<", value, constant(-87.0))
    x = builder.select(vanishes, constant(0.0), value)
    x = builder.select(builder.fcmp_ordered(">", x, constant(88.0)), constant(88.0), x)
    # exp(x) = 2**k * exp(r), with r = x - k ln 2. ln 2 has two parts, so that the first product is exact.
    k = call(builder, f"rint.v{count}f32", floats, builder.fmul(x, constant(1 / math.log(2))))
    r = multiply_add(k, constant(355 / 512 - math.log(2)), multiply_add(k, constant(-355 / 512), x))
    series = constant(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = multiply_add(series, r, constant(1 / math.factorial(power)))
    exponent = builder.shl(builder.add(builder.fptosi(k, ints), ints([127] * count)), ints([23] * count))
    return builder.select(vanishes, constant(0.0), builder.fmul(series, builder.bitcast(exponent, floats)))


@intrinsic
def exp(_: Any, value: Any) -> Any:
    """Accurate to a few units in the last place. Below -87 it is zero, and above 88 it stays finite."""
    return _lanes(_lanes), lambda c, b, s, args: _exp(b, *args)


@intrinsic
def silu(_: Any, value: Any) -> Any:
    """For a vector of any length."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        ones = value.vector([1.0] * value.vector.count)
        return builder.fdiv(args[0], builder.fadd(ones, _exp(builder, builder.fneg(args[0]))))

    return value(value), build
