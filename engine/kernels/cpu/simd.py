"""A numba type for a SIMD vector of 16 floats, which LLVM maps to the processor's own vector registers.

numba vectorises simple loops by itself, but it will not keep a tile of sums in registers, so the kernels spell their
vector operations out. Vectors have `+`, `-`, `*`, `/` and the functions below.

An `@intrinsic` runs at compile time. It is given the types of its arguments, and returns its signature and a `codegen`
function that emits its LLVM instructions. Callers leave out its first parameter, `typing_context`.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from engine.kernels.cpu.numba_internals import emit_llvm_call, emit_pointer

LANES = 16
"""The floats in a vector. They fill one cache line."""

FLOAT32 = ir.FloatType()
INT8 = ir.IntType(8)
INT16 = ir.IntType(16)
INT32 = ir.IntType(32)
_FLOATS = ir.VectorType(FLOAT32, LANES)
_INTS = ir.VectorType(INT32, LANES)

# The arguments of `llvm.prefetch`.
_FOR_READING = INT32(0)
_INTO_L2 = INT32(2)
_DATA_CACHE = INT32(1)


class VectorType(types.Type):  # type: ignore[misc]
    """numba's type for an LLVM vector of any length. `contents` says what is packed into each lane, if anything."""

    def __init__(self, llvm_type: Any, contents: str = "") -> None:
        self.llvm_type = llvm_type
        super().__init__(f"vector({llvm_type}{contents})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    """Tells numba to pass a vector by value, as it does a number."""

    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        super().__init__(manager, vector_type, vector_type.llvm_type)


_vector = VectorType(_FLOATS)


def emit_broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    """Emit a vector that has `scalar` in each of its lanes."""
    undefined = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    in_first_lane = builder.insert_element(undefined, scalar, INT32(0))
    all_from_first_lane = ir.VectorType(INT32, lanes)(None)
    return builder.shuffle_vector(in_first_lane, in_first_lane, all_from_first_lane)


def emit_shuffle(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    """Emit the given lanes of `first` and `second` laid end to end."""
    lane_numbers = ir.VectorType(INT32, len(lanes))(list(lanes))
    return builder.shuffle_vector(first, second, lane_numbers)


@intrinsic
def load(typing_context: Any, array_type: Any, offset: Any) -> Any:
    """`load(array, offset)` reads a vector from a float32 array. Nothing checks the bounds."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, offset = args
        pointer = emit_pointer(context, builder, array_type, array, offset, _FLOATS)
        return builder.load(pointer, align=4)

    return _vector(array_type, types.intp), codegen


@intrinsic
def store(typing_context: Any, array_type: Any, offset: Any, vector_type: Any) -> Any:
    """`store(array, offset, vector)` writes a vector of any length. Nothing checks the bounds."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        array, offset, vector = args
        pointer = emit_pointer(context, builder, array_type, array, offset, vector_type.llvm_type)
        builder.store(vector, pointer, align=4)

    return types.void(array_type, types.intp, vector_type), codegen


@intrinsic
def prefetch(typing_context: Any, array_type: Any, offset: Any) -> Any:
    """`prefetch(array, offset)` starts to bring a line into the L2 cache. It is only a hint, so any offset is safe."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        array, offset = args
        line = emit_pointer(context, builder, array_type, array, offset, INT8)
        emit_llvm_call(builder, "prefetch.p0", ir.VoidType(), [line, _FOR_READING, _INTO_L2, _DATA_CACHE])

    return types.void(array_type, types.intp), codegen


@intrinsic
def splat(typing_context: Any, scalar: Any) -> Any:
    """Return a vector with `scalar` in every lane."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (scalar,) = args
        return emit_broadcast(builder, scalar, LANES)

    return _vector(types.float32), codegen


@intrinsic
def fma(typing_context: Any, left: Any, right: Any, addend: Any) -> Any:
    """Return `left * right + addend`, in one instruction where the processor has it."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_llvm_call(builder, f"fmuladd.v{LANES}f32", _FLOATS, args)

    return _vector(_vector, _vector, _vector), codegen


@intrinsic
def maximum(typing_context: Any, left: Any, right: Any) -> Any:
    """Return the larger number in each lane. Where either is NaN, it is the one from `right`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right = args
        left_is_larger = builder.fcmp_ordered(">", left, right)
        return builder.select(left_is_larger, left, right)

    return _vector(_vector, _vector), codegen


@intrinsic
def where_at_least(typing_context: Any, left: Any, right: Any, vector: Any) -> Any:
    """Return `vector` in the lanes where `left >= right`, and zero in the others."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right, vector = args
        is_kept = builder.fcmp_ordered(">=", left, right)
        zeros = _FLOATS(None)
        return builder.select(is_kept, vector, zeros)

    return _vector(_vector, _vector, _vector), codegen


@intrinsic
def keep_lanes(typing_context: Any, vector: Any, start: Any, end: Any, filler: Any) -> Any:
    """Return `vector` in the lanes of `range(start, end)`, and the number `filler` in the others."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, start, end, filler = args
        starts = emit_broadcast(builder, start, LANES)
        ends = emit_broadcast(builder, end, LANES)
        fillers = emit_broadcast(builder, filler, LANES)
        lane_numbers = _INTS(list(range(LANES)))
        from_start = builder.icmp_signed(">=", lane_numbers, starts)
        before_end = builder.icmp_signed("<", lane_numbers, ends)
        return builder.select(builder.and_(from_start, before_end), vector, fillers)

    return _vector(_vector, types.int32, types.int32, types.float32), codegen


@intrinsic
def reduce_max(typing_context: Any, vector: Any) -> Any:
    """Return the largest lane of a vector that holds no NaN."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_llvm_call(builder, f"vector.reduce.fmax.v{LANES}f32", FLOAT32, args, fastmath=("nnan",))

    return types.float32(_vector), codegen


@intrinsic
def reduce_sum(typing_context: Any, vector: Any) -> Any:
    """Return the sum of the lanes, added in whichever order is fastest."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (vector,) = args
        name = f"vector.reduce.fadd.v{LANES}f32"
        return emit_llvm_call(builder, name, FLOAT32, [FLOAT32(0), vector], fastmath=("reassoc",))

    return types.float32(_vector), codegen


def _define_operator(python_operator: Callable[..., Any], llvm_instruction: str) -> None:
    """Make a Python operator work on two vectors of the same length."""

    @intrinsic
    def apply(typing_context: Any, left_type: Any, right_type: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            left, right = args
            emit = getattr(builder, llvm_instruction)
            return emit(left, right)

        return left_type(left_type, left_type), codegen

    @overload(python_operator, strict=False)
    def choose_implementation(left: Any, right: Any) -> Any:
        if isinstance(left, VectorType) and left == right:
            return lambda left, right: apply(left, right)
        return None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
