"""Emits the instructions that multiply a group of narrow numbers in each 32-bit lane, and add the products to a sum.

Each function takes LLVM vectors of int32s for its operands, and uses the best instruction that the processor has.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from engine.kernels.cpu.numba_internals import emit_llvm_call
from engine.kernels.cpu.processor import HAS_AVX2, HAS_AVX512, HAS_VNNI
from engine.kernels.cpu.simd import INT16, INT32, emit_shuffle

VNNI_ZERO_POINT = 128 if HAS_VNNI else 0
"""What `emit_int8_quads` needs added to each weight, because VNNI multiplies unsigned bytes by signed ones."""

_REGISTER_LANES = 16 if HAS_AVX512 else 8


def emit_int16_pairs(builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    """Multiply pairs of int16s. x86's `pmaddwd` does it at twice the rate of floats."""
    if not HAS_AVX2:
        return _emit_portable(builder, sums, inputs, weights, bits=16)
    instruction = "x86.avx512.pmaddw.d.512" if HAS_AVX512 else "x86.avx2.pmadd.wd"

    def emit(sums: Any, inputs: Any, weights: Any) -> Any:
        operands = [emit_as(builder, inputs, INT16), emit_as(builder, weights, INT16)]
        return builder.add(sums, emit_llvm_call(builder, instruction, sums.type, operands))

    return emit_by_register(builder, emit, _REGISTER_LANES, sums, inputs, weights)


def emit_int8_quads(builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    """Multiply groups of four bytes, which are from -127 to 127 before VNNI_ZERO_POINT is added to the weights."""

    def emit_with_vnni(sums: Any, inputs: Any, weights: Any) -> Any:
        instruction = f"x86.avx512.vpdpbusd.{_REGISTER_LANES * INT32.width}"
        return emit_llvm_call(builder, instruction, sums.type, [sums, weights, inputs])

    if HAS_VNNI:
        return emit_by_register(builder, emit_with_vnni, _REGISTER_LANES, sums, inputs, weights)
    return _emit_portable(builder, sums, inputs, weights, bits=8)


def emit_bfloat16_pairs(builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    """Multiply pairs of bfloat16s into float32 sums. Only a processor with HAS_BFLOAT16_DOT can run this."""

    def emit(sums: Any, inputs: Any, weights: Any) -> Any:
        return emit_llvm_call(builder, "x86.avx512bf16.dpbf16ps.512", sums.type, [sums, inputs, weights])

    return emit_by_register(builder, emit, _REGISTER_LANES, sums, inputs, weights)


def _emit_portable(builder: Any, sums: Any, inputs: Any, weights: Any, bits: int) -> Any:
    """Multiply signed integers of so many bits with plain 32-bit arithmetic."""

    def constant(number: int) -> Any:
        return sums.type([number] * sums.type.count)

    def extract(groups: Any, bits_above: int) -> Any:
        at_the_top = builder.shl(groups, constant(bits_above))
        return builder.ashr(at_the_top, constant(INT32.width - bits))

    for bits_above in range(0, INT32.width, bits):
        products = builder.mul(extract(inputs, bits_above), extract(weights, bits_above))
        sums = builder.add(sums, products)
    return sums


def emit_by_register(builder: Any, emit: Callable[..., Any], register_lanes: int, *vectors: Any) -> Any:
    """Halve the vectors until they fit one register, apply `emit` to those parts, and join its results."""
    lanes = vectors[0].type.count
    if lanes == register_lanes:
        return emit(*vectors)
    results = []
    for half in (range(lanes // 2), range(lanes // 2, lanes)):
        parts = [emit_shuffle(builder, vector, vector, half) for vector in vectors]
        results.append(emit_by_register(builder, emit, register_lanes, *parts))
    first_half, second_half = results
    return emit_shuffle(builder, first_half, second_half, range(lanes))


def emit_as(builder: Any, int32s: Any, item_type: Any) -> Any:
    """Emit the same bits as a vector of narrower integers."""
    count = int32s.type.count * INT32.width // item_type.width
    return builder.bitcast(int32s, ir.VectorType(item_type, count))
