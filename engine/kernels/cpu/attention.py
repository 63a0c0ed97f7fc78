"""Paged attention that reads the cache in place, for prompts and single tokens alike.

Keys are [block, head, width, 16 tokens], so one vector holds a feature of a block's every key and
a score needs no sum across lanes. Values are [block, head, 16 tokens, width padded to whole rows].
A tile's rows are (token, query head) pairs that share a KV head, and so each key that is loaded.
Tiles are taken one KV head at a time, so a prefix that sequences share comes from memory once.
"""

import numpy as np
from numba import prange

from engine.kernels.cpu.lanes import (
    LANES,
    Array,
    claim,
    compiled,
    counters,
    exp,
    inlined,
    keep_lanes,
    kernel,
    largest,
    load,
    maximum,
    prefetch,
    splat,
    store,
    total,
)
from engine.kernels.cpu.tiles import ROWS, WIDE, Tile, add_products, for_any_height, join, load_row, zeros_like

_PAGES_A_ROW = WIDE // LANES
_HEADS, _PAGES, _ROWS = "f4[:,:,:]", "f4[:,:,:,::1]", "f4[:,:,::1]"


@inlined
def _fetch(memory: Array, pages: Array, page: int, line: int) -> None:
    """A line of each page of a row. Blocks lie anywhere, so the processor cannot guess what is read next."""
    for ahead in range(_PAGES_A_ROW):
        prefetch(memory, pages[np.uint64(page + ahead)] * memory.shape[2] * memory.shape[3] + line * LANES)


@for_any_height
def _score(
    zeros: Tile,
    queries: Array,
    keys: Array,
    values: Array,
    pages: Array,
    warm: int,
    first: int,
    end: int,
    scores: Array,
) -> None:
    """`pages` counts (block, head) pairs, and goes on a little past the last. Those before `warm` were just read."""
    width = keys.shape[2]
    for page in range(first // LANES, (end + LANES - 1) // LANES, _PAGES_A_ROW):
        tile, one, other = zeros, pages[page] * width * LANES, pages[page + 1] * width * LANES
        is_cold = page + 2 * _PAGES_A_ROW > warm
        for feature in range(width):
            if is_cold:
                _fetch(keys, pages, page + _PAGES_A_ROW, feature)
                _fetch(values, pages, page, feature)
            key = join(load(keys, one + feature * LANES), load(keys, other + feature * LANES))
            tile = add_products(tile, queries, feature, width, key)
        for row in range(len(tile)):
            store(scores, row * scores.shape[1] + page * LANES, tile[row])


@inlined
def _softmax(row: Array, first: int, end: int, low: int, high: int, softcap: float, sink: float) -> float:
    """Turn scores into weights, zero outside [low, high), and return their sum with the sink's."""
    first, end = first // LANES * LANES, (end + LANES - 1) // LANES * LANES
    if softcap:
        for place in range(first, end, LANES):
            growth = exp(load(row, place) * splat(2 / softcap))
            store(row, place, (growth - splat(1)) / (growth + splat(1)) * splat(softcap))
    for place in range(first, end, LANES):
        if place < low or place + LANES > high:
            store(row, place, keep_lanes(load(row, place), low - place, high - place, -np.inf))
    peaks = splat(sink)
    for place in range(first, end, LANES):
        peaks = maximum(peaks, load(row, place))
    peak, sums = largest(peaks), splat(0)
    for place in range(first, end, LANES):
        weights = exp(load(row, place) - splat(peak))
        store(row, place, weights)
        sums = sums + weights
    return float(total(sums) + (np.exp(sink - peak) if sink > -np.inf else 0))


@for_any_height
def _mix(zeros: Tile, weights: Array, values: Array, pages: Array, first: int, end: int, sums: Array) -> None:
    width = values.shape[3]
    for column in range(0, width, WIDE):
        tile = zeros
        for page in range(first // LANES, (end + LANES - 1) // LANES):
            base = pages[page] * LANES * width + column
            for offset in range(min(LANES, end - page * LANES)):
                value = load_row(values, base + offset * width)
                tile = add_products(tile, weights, page * LANES + offset, weights.shape[1], value)
        for row in range(len(tile)):
            store(sums, row * width + column, tile[row])


@inlined
def _copy_scaled(source: Array, factor: float, target: Array) -> None:
    whole = len(target) // LANES * LANES
    for place in range(0, whole, LANES):
        store(target, place, load(source, place) * splat(factor))
    for place in range(whole, len(target)):
        target[place] = source[place] * factor


@compiled
def _clear(padding: Array) -> None:
    """In a kernel's own body, this would wake every thread."""
    padding[:] = 0


@compiled
def _list_tiles(query_starts: Array, group: int) -> Array:
    """Each tile's sequence, and its first row among the pass's (token, head of the group) pairs."""
    tiles, count = np.empty((query_starts[-1] * group // ROWS + len(query_starts), 2), np.int64), 0
    for sequence in range(len(query_starts) - 1):
        for row in range(query_starts[sequence] * group, query_starts[sequence + 1] * group, ROWS):
            tiles[count, 0], tiles[count, 1] = sequence, row
            count += 1
    return tiles[:count]


@compiled
def _attend_tiles(
    query: Array,
    keys: Array,
    values: Array,
    positions: Array,
    query_starts: Array,
    slots: Array,
    block_table: Array,
    scale: float,
    window: int,
    softcap: float,
    sinks: Array,
    out: Array,
    tiles: Array,
    claimed: Array,
) -> None:
    kv_heads, group = keys.shape[1], out.shape[1] // keys.shape[1]
    queries, sums = np.empty((ROWS, query.shape[2]), np.float32), np.empty((ROWS, values.shape[3]), np.float32)
    pages, norms = np.full(block_table.shape[1] + 3, -1), np.empty(ROWS, np.float32)
    scores = np.empty((ROWS, len(pages) * LANES), np.float32)
    while True:
        task = claim(claimed, 0)
        if task >= kv_heads * len(tiles):
            return
        kv_head, (sequence, start) = task // len(tiles), tiles[task % len(tiles)]
        height = min(ROWS, query_starts[sequence + 1] * group - start)
        first, end = max(0, positions[start // group] + 1 - window), positions[(start + height - 1) // group] + 1
        last = (end - 1) // LANES
        warm = first // LANES
        for page in range(first // LANES, last + 4):
            found = block_table[slots[sequence], min(page, last)] * kv_heads + kv_head
            warm += pages[page] == found
            pages[page] = found
        for row in range(height):
            token, head = (start + row) // group, kv_head * group + (start + row) % group
            _copy_scaled(query[token, head], np.float32(scale), queries[row])
        _score(height, zeros_like(keys), queries, keys, values, pages, warm, first, end, scores)
        for row in range(height):
            high, head = positions[(start + row) // group] + 1, kv_head * group + (start + row) % group
            norms[row] = 1 / _softmax(scores[row], first, end, max(0, high - window), high, softcap, sinks[head])
        _mix(height, zeros_like(values), scores, values, pages, first, end, sums)
        for row in range(height):
            token, head = (start + row) // group, kv_head * group + (start + row) % group
            _copy_scaled(sums[row], norms[row], out[token, head])


@kernel(f"void({_ROWS}, {_PAGES}, {_PAGES}, i4[::1], i4[::1], i4[::1], i4[:,::1], f4, i8, f4, f4[::1], {_ROWS}, i8)")
def attend(
    query: Array,
    keys: Array,
    values: Array,
    positions: Array,
    starts: Array,
    slots: Array,
    table: Array,
    scale: float,
    window: int,
    softcap: float,
    sinks: Array,
    out: Array,
    threads: int,
) -> None:
    """`query` may have more heads than `out`, which are not looked at."""
    _clear(out[starts[-1] :])
    tiles, claimed = _list_tiles(starts, out.shape[1] // keys.shape[1]), counters(1)
    for _ in prange(threads):
        _attend_tiles(
            query, keys, values, positions, starts, slots, table, scale, window, softcap, sinks, out, tiles, claimed
        )


@inlined
def _rotate(heads: Array, cos: Array, sin: Array) -> None:
    half = heads.shape[1] // 2
    whole = half // LANES * LANES
    for index in range(len(heads)):
        head = heads[index]
        for feature in range(0, whole, LANES):
            lows, highs = load(head, feature), load(head, feature + half)
            store(head, feature, lows * load(cos, feature) - highs * load(sin, feature))
            store(head, feature + half, highs * load(cos, feature + half) + lows * load(sin, feature + half))
        for feature in range(whole, half):
            low, high = head[feature], head[feature + half]
            head[feature] = low * cos[feature] - high * sin[feature]
            head[feature + half] = high * cos[feature + half] + low * sin[feature + half]


@kernel(f"void({_HEADS}, {_HEADS}, {_HEADS}, f4[:,::1], f4[:,::1], i4[::1], {_PAGES}, {_PAGES})")
def rotate_and_store(
    query: Array, key: Array, value: Array, cos: Array, sin: Array, places: Array, keys: Array, values: Array
) -> None:
    """Rotates `query` and `key` in place, unless `cos` is empty. A head's features lie side by side."""
    for token in prange(len(places)):
        if places[token] < 0:
            continue
        if len(cos):
            _rotate(query[token], cos[token], sin[token])
            _rotate(key[token], cos[token], sin[token])
        block, offset = divmod(places[token], LANES)
        for head in range(key.shape[1]):
            for feature in range(key.shape[2]):
                keys[block, head, feature, offset] = key[token, head, feature]
            _copy_scaled(value[token, head], np.float32(1), values[block, head, offset, : value.shape[2]])
