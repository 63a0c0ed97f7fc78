"""The kernels that pass once over each token: RoPE with the cache write, the norm, the activation and fp8."""

from typing import TypeAlias

import triton
import triton.language as tl

from engine.config import BLOCK_TOKENS

_BLOCK = tl.constexpr(BLOCK_TOKENS)
_MOST_FP8 = tl.constexpr(448.0)

Pointer: TypeAlias = tl.tensor


@triton.jit
def _move(
    source: Pointer,
    source_stride: int,
    target: Pointer,
    target_stride: int,
    cos: Pointer,
    sin: Pointer,
    token: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_LANES: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Copy one token's heads, rotated if there is a `cos`."""
    head = tl.arange(0, HEAD_LANES)[:, None]
    if cos is None:
        lane = tl.arange(0, LANES)[None, :]
        mask = (head < HEADS) & (lane < WIDTH)
        tl.store(target + head * target_stride + lane, tl.load(source + head * source_stride + lane, mask=mask), mask)
    else:
        half: tl.constexpr = WIDTH // 2
        lane = tl.arange(0, LANES // 2)[None, :]
        mask = (head < HEADS) & (lane < half)
        low = tl.load(source + head * source_stride + lane, mask=mask).to(tl.float32)
        high = tl.load(source + head * source_stride + lane + half, mask=mask).to(tl.float32)
        # Both halves of transformers' tables are the same.
        cosine = tl.load(cos + token * WIDTH + lane, mask=lane < half).to(tl.float32)
        sine = tl.load(sin + token * WIDTH + lane, mask=lane < half).to(tl.float32)
        tl.debug_barrier()  # The target may be the source, and several threads may hold one element.
        kind: tl.constexpr = target.dtype.element_ty
        tl.store(target + head * target_stride + lane, (low * cosine - high * sine).to(kind), mask)
        tl.store(target + head * target_stride + lane + half, (high * cosine + low * sine).to(kind), mask)


@triton.jit
def rotate_and_store(
    query: Pointer,
    key: Pointer,
    value: Pointer,
    cos: Pointer,
    sin: Pointer,
    places: Pointer,
    keys: Pointer,
    values: Pointer,
    query_stride: int,
    query_head_stride: int,
    key_stride: int,
    key_head_stride: int,
    value_stride: int,
    value_head_stride: int,
    HEADS: tl.constexpr,
    HEAD_LANES: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KV_LANES: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    KEY_LANES: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    VALUE_LANES: tl.constexpr,
) -> None:
    """One program a token. Queries are rotated in place."""
    token = tl.program_id(0).to(tl.int64)
    place = tl.load(places + token).to(tl.int64)
    if place >= 0:
        cell = place // _BLOCK * KV_HEADS * _BLOCK + place % _BLOCK
        if cos is not None:
            heads, stride = query + token * query_stride, query_head_stride
            _move(heads, stride, heads, stride, cos, sin, token, HEADS, HEAD_LANES, KEY_WIDTH, KEY_LANES)
        source, target = key + token * key_stride, keys + cell * KEY_WIDTH
        _move(
            source,
            key_head_stride,
            target,
            _BLOCK * KEY_WIDTH,
            cos,
            sin,
            token,
            KV_HEADS,
            KV_LANES,
            KEY_WIDTH,
            KEY_LANES,
        )
        source, target = value + token * value_stride, values + cell * VALUE_WIDTH
        _move(
            source,
            value_head_stride,
            target,
            _BLOCK * VALUE_WIDTH,
            None,
            None,
            token,
            KV_HEADS,
            KV_LANES,
            VALUE_WIDTH,
            VALUE_LANES,
        )


@triton.jit(do_not_specialize=["count"])
def rms_norm(
    x: Pointer,
    add: Pointer,
    weight: Pointer,
    out: Pointer,
    count: int,
    eps: float,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Rounds where transformers does: after the sum, and before the weight."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    lane = tl.arange(0, LANES)[None, :]
    place, mask = row * WIDTH + lane, (row < count) & (lane < WIDTH)
    kind: tl.constexpr = out.dtype.element_ty
    wide = tl.load(x + place, mask=mask, other=0.0).to(tl.float32)
    if add is not None:
        wide = (wide + tl.load(add + place, mask=mask, other=0.0).to(tl.float32)).to(kind).to(tl.float32)
    factor = tl.rsqrt(tl.sum(wide * wide, 1) / WIDTH + eps)
    if add is not None:
        tl.store(x + place, wide.to(kind), mask=mask)
    normed = (wide * factor[:, None]).to(kind).to(tl.float32)
    tl.store(out + place, (normed * tl.load(weight + lane, mask=lane < WIDTH).to(tl.float32)).to(kind), mask=mask)


@triton.jit
def gated_silu(gate_and_up: Pointer, out: Pointer, WIDTH: tl.constexpr, LANES: tl.constexpr) -> None:
    """The grid is (tokens, pieces of a row)."""
    row, lane = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    gate = tl.load(gate_and_up + row * 2 * WIDTH + lane, mask=lane < WIDTH).to(tl.float32)
    up = tl.load(gate_and_up + (row * 2 + 1) * WIDTH + lane, mask=lane < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + lane, (gate * tl.sigmoid(gate) * up).to(out.dtype.element_ty), mask=lane < WIDTH)


@triton.jit
def to_fp8(x: Pointer, out: Pointer, scales: Pointer, WIDTH: tl.constexpr, LANES: tl.constexpr) -> None:
    """One program a row, whose largest magnitude becomes the format's."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    peaks = tl.full((LANES,), 1e-12, tl.float32)
    for start in range(0, WIDTH, LANES):
        part = tl.load(x + row * WIDTH + start + lane, mask=start + lane < WIDTH, other=0)
        peaks = tl.maximum(peaks, tl.abs(part.to(tl.float32)))
    scale = tl.max(peaks) / _MOST_FP8
    tl.store(scales + row, scale)
    for start in range(0, WIDTH, LANES):
        part = tl.load(x + row * WIDTH + start + lane, mask=start + lane < WIDTH, other=0)
        narrow = tl.clamp(part.to(tl.float32) / scale, -_MOST_FP8, _MOST_FP8).to(tl.float8e4nv)
        tl.store(out + row * WIDTH + start + lane, narrow, start + lane < WIDTH)
