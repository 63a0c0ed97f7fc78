"""The Triton kernels that work on each row of [tokens, width] alone: RMSNorm, gated SiLU and quantisation to fp8."""

from typing import TypeAlias

import triton
import triton.language as tl

_FP8_MAX = tl.constexpr(448.0)
# A row of zeros is scaled as if it held this, so that its scale is not zero.
_SMALLEST_MAGNITUDE = tl.constexpr(1e-12)

Pointer: TypeAlias = tl.tensor


@triton.jit(do_not_specialize=["row_count"])
def rms_norm(
    x: Pointer,
    add: Pointer,
    weight: Pointer,
    out: Pointer,
    row_count: int,
    eps: float,
    WIDTH: tl.constexpr,
    WIDTH_PADDED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    """Normalise the rows of `x` into `out`, TILE_ROWS in each program. Unless `add` is None, `x += add` comes first.

    It computes in float32, and rounds where transformers does: after the addition, and before the weight is applied.
    """
    first_row = tl.program_id(0).to(tl.int64) * TILE_ROWS
    row = (first_row + tl.arange(0, TILE_ROWS))[:, None]
    column = tl.arange(0, WIDTH_PADDED)[None, :]
    offsets = row * WIDTH + column
    mask = (row < row_count) & (column < WIDTH)
    dtype: tl.constexpr = out.dtype.element_ty

    hidden = tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32)
    if add is not None:
        addend = tl.load(add + offsets, mask=mask, other=0.0).to(tl.float32)
        hidden = (hidden + addend).to(dtype).to(tl.float32)
    factor = tl.rsqrt(tl.sum(hidden * hidden, 1) / WIDTH + eps)
    if add is not None:
        tl.store(x + offsets, hidden.to(dtype), mask=mask)
    normed = (hidden * factor[:, None]).to(dtype).to(tl.float32)
    targets = out + offsets
    weights = tl.load(weight + column, mask=column < WIDTH).to(tl.float32)
    tl.store(targets, (normed * weights).to(dtype), mask=mask)


@triton.jit
def gated_silu(gate_and_up: Pointer, out: Pointer, WIDTH: tl.constexpr, TILE_WIDTH: tl.constexpr) -> None:
    """Write `silu(gate) * up` into [tokens, WIDTH], from [tokens, 2 * WIDTH]. The grid is (tokens, tiles of a row)."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE_WIDTH + tl.arange(0, TILE_WIDTH)
    mask = column < WIDTH
    gate = tl.load(gate_and_up + row * 2 * WIDTH + column, mask=mask).to(tl.float32)
    up = tl.load(gate_and_up + (row * 2 + 1) * WIDTH + column, mask=mask).to(tl.float32)
    targets = out + row * WIDTH + column
    activated = gate * tl.sigmoid(gate) * up
    tl.store(targets, activated.to(out.dtype.element_ty), mask=mask)


@triton.jit
def to_fp8(x: Pointer, out: Pointer, scales: Pointer, WIDTH: tl.constexpr, TILE_WIDTH: tl.constexpr) -> None:
    """Quantise one row in each program, with the scale that makes its largest magnitude the largest that fp8 has."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, TILE_WIDTH)
    maxima = tl.full((TILE_WIDTH,), _SMALLEST_MAGNITUDE, tl.float32)
    for start in range(0, WIDTH, TILE_WIDTH):
        tile = tl.load(x + row * WIDTH + start + column, mask=start + column < WIDTH, other=0)
        maxima = tl.maximum(maxima, tl.abs(tile.to(tl.float32)))
    scale = tl.max(maxima) / _FP8_MAX
    tl.store(scales + row, scale)

    for start in range(0, WIDTH, TILE_WIDTH):
        mask = start + column < WIDTH
        tile = tl.load(x + row * WIDTH + start + column, mask=mask, other=0)
        scaled = tl.clamp(tile.to(tl.float32) / scale, -_FP8_MAX, _FP8_MAX)
        quantized = scaled.to(tl.float8e4nv)
        tl.store(out + row * WIDTH + start + column, quantized, mask)
