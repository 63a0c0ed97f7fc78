"""Paged attention over spans of queries: see `Spans`.

A program takes ROWS (token, query head) pairs that share a KV head, so that each key is loaded once
for them all. Its softmax is online, and in base 2. A pass over part of the keys leaves a partial result with its
log-sum-exp: part 0 is the shared prefix, and the parts after it are the splits of the remaining keys.
Caches are [block, head, token, width].
"""

import math
from typing import TypeAlias

import triton
import triton.language as tl

from engine.config import BLOCK_TOKENS

_BLOCK = tl.constexpr(BLOCK_TOKENS)
# The logit of nothing. It is finite, so that two of them can be subtracted.
_NOTHING = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(math.log2(math.e))

Pointer: TypeAlias = tl.tensor


@triton.jit
def _load_rows(base: Pointer, rows: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """[rows, LANES], where `rows` are offsets and LANES is WIDTH rounded up to a power of two."""
    lanes = tl.arange(0, LANES)[None, :]
    return tl.load(base + rows[:, None] + lanes, mask=mask[:, None] & (lanes < WIDTH), other=0.0)


@triton.jit
def _load_cells(cache: Pointer, cells: tl.tensor, WIDTH: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """A tile of keys or values. It needs a mask only if the head size is not a power of two."""
    lanes = tl.arange(0, LANES)[None, :]
    pointers = cache + cells[:, None].to(tl.int64) * WIDTH + lanes
    if WIDTH == LANES:
        tile = tl.load(pointers)
    else:
        tile = tl.load(pointers, mask=lanes < WIDTH, other=0.0)
    return tile


@triton.jit
def _store_rows(
    base: Pointer, rows: tl.tensor, mask: tl.tensor, value: tl.tensor, WIDTH: tl.constexpr, LANES: tl.constexpr
) -> None:
    lanes = tl.arange(0, LANES)[None, :]
    tl.store(base + rows[:, None] + lanes, value.to(base.dtype.element_ty), mask=mask[:, None] & (lanes < WIDTH))


@triton.jit(do_not_specialize=["table_stride", "part_stride"])
def attend(
    query: Pointer,
    keys: Pointer,
    values: Pointer,
    out: Pointer,
    partials: Pointer,
    log_sums: Pointer,
    spans: Pointer,
    span_count: Pointer,
    order: Pointer,
    positions: Pointer,
    block_table: Pointer,
    sinks: Pointer,
    token_stride: int,
    head_stride: int,
    table_stride: int,
    part_stride: int,
    scale: float,
    window: int,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    KEY_LANES: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PREFIX: tl.constexpr,
    AFTER_PREFIX: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """The grid is (KV heads x tiles of a span, spans, splits). It is fixed, as a graph needs, so spans wrap around."""
    kv_head = tl.program_id(0) % KV_HEADS
    first_row = tl.program_id(0) // KV_HEADS * ROWS
    split = tl.program_id(2)
    # Most programs take one span. Values that were hoisted out of this loop would only spill registers.
    for span in tl.range(tl.program_id(1), tl.load(span_count), tl.num_programs(1), disable_licm=True):
        count = tl.load(spans + 4 * span + 1)
        if first_row < count * GROUP:
            row = first_row + tl.arange(0, ROWS)
            head = kv_head * GROUP + row % GROUP
            live = row < count * GROUP
            token = tl.load(order + tl.load(spans + 4 * span) + row // GROUP, mask=live, other=0)
            blocks = block_table + tl.load(spans + 4 * span + 2).to(tl.int64) * table_stride
            shared = tl.load(spans + 4 * span + 3)
            position = tl.load(positions + token, mask=live, other=-1)
            query_offsets = token.to(tl.int64) * token_stride + head * head_stride
            queries = _load_rows(query, query_offsets, live, KEY_WIDTH, KEY_LANES)

            first_position = tl.min(tl.where(live, position, 2**30))
            last_position = tl.max(position)
            low = tl.maximum(first_position + 1 - window, 0 if PREFIX else shared)
            high = shared if PREFIX else last_position + 1
            if SPLIT:
                share = tl.cdiv(high - low, tl.num_programs(2) * KEYS) * KEYS
                low += split * share
                high = tl.minimum(high, low + share)
            # Every row sees the keys in this range, so a tile that lies within it needs no mask.
            unmasked_low = last_position + 1 - window
            unmasked_high = tl.minimum(high, first_position + 1)

            # The softmax starts from one key that has no value: the sink, or nothing.
            peak = tl.full([ROWS], _NOTHING, tl.float32)
            total = tl.full([ROWS], 1.0, tl.float32)
            mixed = tl.zeros([ROWS, VALUE_LANES], tl.float32)
            if sinks is not None and not PREFIX:
                if split == 0:
                    peak = tl.load(sinks + head).to(tl.float32) * _LOG2_E
            if AFTER_PREFIX:
                earlier = row < tl.where((split == 0) & (shared > 0), count * GROUP, 0)
                source = token * (KV_HEADS * GROUP) + head
                log_sum = tl.load(log_sums + source, mask=earlier, other=_NOTHING)
                higher = tl.maximum(peak, log_sum)
                weight = tl.exp2(log_sum - higher)
                mixed = _load_rows(partials, source.to(tl.int64) * VALUE_WIDTH, earlier, VALUE_WIDTH, VALUE_LANES)
                mixed *= weight[:, None]
                total = tl.exp2(peak - higher) + weight
                peak = higher

            for start in range(low, high, KEYS):
                place = start + tl.arange(0, KEYS)
                # Past the end, the last key is read again and masked below. The cache's memory there may hold NaN.
                cached_place = tl.minimum(place, high - 1).to(tl.uint32)
                block = tl.load(blocks + cached_place // _BLOCK).to(tl.uint32)
                cell = (block * KV_HEADS + kv_head) * _BLOCK + cached_place % _BLOCK
                key = _load_cells(keys, cell, KEY_WIDTH, KEY_LANES)
                value = _load_cells(values, cell, VALUE_WIDTH, VALUE_LANES)
                scores = tl.dot(queries, tl.trans(key), input_precision="ieee")
                if SOFTCAP > 0:
                    # tanh(x) = 2 sigmoid(2x) - 1
                    scores = (2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP * _LOG2_E)
                else:
                    scores *= scale * _LOG2_E
                if (start < unmasked_low) | (start + KEYS > unmasked_high):
                    newest = tl.minimum(position, high - 1)
                    visible = (place[None, :] <= newest[:, None]) & (place[None, :] > (position - window)[:, None])
                    scores = tl.where(visible, scores, -float("inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                decay = tl.exp2(peak - new_peak)
                weights = tl.exp2(scores - new_peak[:, None])
                total = total * decay + tl.sum(weights, 1)
                mixed = tl.dot(weights.to(value.dtype), value, mixed * decay[:, None], input_precision="ieee")
                peak = new_peak

            target = token * (KV_HEADS * GROUP) + head
            mixed = mixed / total[:, None]
            if PREFIX or SPLIT:
                if SPLIT:
                    target += (split + 1) * part_stride
                tl.store(log_sums + target, peak + tl.log2(total), mask=live)
                _store_rows(partials, target.to(tl.int64) * VALUE_WIDTH, live, mixed, VALUE_WIDTH, VALUE_LANES)
            else:
                _store_rows(out, target.to(tl.int64) * VALUE_WIDTH, live, mixed, VALUE_WIDTH, VALUE_LANES)


@triton.jit(do_not_specialize=["part_stride", "splits"])
def merge_splits(
    out: Pointer,
    partials: Pointer,
    log_sums: Pointer,
    spans: Pointer,
    span_count: Pointer,
    order: Pointer,
    part_stride: int,
    splits: int,
    VALUE_WIDTH: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    """The grid is (query heads, spans of one token)."""
    if tl.program_id(1) < tl.load(span_count):
        target = tl.load(order + tl.load(spans + 4 * tl.program_id(1))) * tl.num_programs(0) + tl.program_id(0)
        split = tl.arange(0, MOST_SPLITS)
        parts = target + (split + 1) * part_stride
        log_sum = tl.load(log_sums + parts, mask=split < splits, other=_NOTHING)
        weights = tl.exp2(log_sum - tl.max(log_sum))
        mixed = _load_rows(partials, parts * VALUE_WIDTH, split < splits, VALUE_WIDTH, VALUE_LANES)
        merged = tl.sum(mixed * weights[:, None], 0) / tl.sum(weights)
        lanes = tl.arange(0, VALUE_LANES)
        tl.store(out + target * VALUE_WIDTH + lanes, merged.to(out.dtype.element_ty), mask=lanes < VALUE_WIDTH)
