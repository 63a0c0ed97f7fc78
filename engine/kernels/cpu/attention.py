"""Paged attention that reads the cache in place, for prompts and single tokens alike.

Keys are [block, head, width, 16 tokens], so one vector holds a feature of a block's every key and
a score needs no sum across lanes. Values are [block, head, 16 tokens, width padded to whole vectors].
A tile is four (token, query head) rows that share a KV head, and so each key that is loaded.
"""

import numpy as np
from numba import prange

from engine.kernels.cpu.lanes import (
    LANES,
    Array,
    compiled,
    exp,
    fma,
    kernel,
    largest,
    load,
    maximum,
    prefetch,
    splat,
    store,
    total,
)

_ROWS = 4
_HEADS, _PAGES, _OUT = "f4[:,:,:]", "f4[:,:,:,::1]", "f4[:,:,::1]"


@compiled
def _score(
    queries: Array, keys: Array, values: Array, blocks: Array, head: int, first: int, end: int, scores: Array
) -> None:
    width, stride = keys.shape[2], scores.shape[1]
    last = (end - 1) // LANES
    for page in range(first // LANES, last + 1):
        base = (blocks[page] * keys.shape[1] + head) * width * LANES
        # Blocks lie anywhere, so the processor cannot guess what is read next.
        next_keys = (blocks[min(page + 1, last)] * keys.shape[1] + head) * width * LANES
        these_values = (blocks[page] * keys.shape[1] + head) * values.shape[3] * LANES
        a = b = c = d = splat(0)
        for feature in range(width):
            key = load(keys, base + feature * LANES)
            prefetch(keys, next_keys + feature * LANES)
            prefetch(values, these_values + feature * LANES)
            a = fma(splat(queries[feature, 0]), key, a)
            b = fma(splat(queries[feature, 1]), key, b)
            c = fma(splat(queries[feature, 2]), key, c)
            d = fma(splat(queries[feature, 3]), key, d)
        store(scores, page * LANES, a)
        store(scores, page * LANES + stride, b)
        store(scores, page * LANES + 2 * stride, c)
        store(scores, page * LANES + 3 * stride, d)


@compiled
def _softmax(row: Array, first: int, end: int, low: int, high: int, softcap: float, sink: float) -> float:
    """Turn scores into weights, zero outside [low, high), and return their sum with the sink's."""
    first, end = first // LANES * LANES, (end + LANES - 1) // LANES * LANES
    if softcap:
        for place in range(first, end, LANES):
            growth = exp(load(row, place) * splat(2 / softcap))
            store(row, place, (growth - splat(1)) / (growth + splat(1)) * splat(softcap))
    row[first:low] = -np.inf
    row[high:end] = -np.inf
    peaks = splat(sink)
    for place in range(first, end, LANES):
        peaks = maximum(peaks, load(row, place))
    peak, sums = largest(peaks), splat(0)
    for place in range(first, end, LANES):
        weights = exp(load(row, place) - splat(peak))
        store(row, place, weights)
        sums = sums + weights
    return float(total(sums) + (np.exp(sink - peak) if sink > -np.inf else 0))


@compiled
def _mix(weights: Array, values: Array, blocks: Array, head: int, first: int, end: int, sums: Array) -> None:
    width = values.shape[3]
    sums[:] = 0
    for page in range(first // LANES, (end + LANES - 1) // LANES):
        base = (blocks[page] * values.shape[1] + head) * LANES * width
        for column in range(0, width, LANES):
            a, b = load(sums, column), load(sums, column + width)
            c, d = load(sums, column + 2 * width), load(sums, column + 3 * width)
            for offset in range(min(LANES, end - page * LANES)):
                value = load(values, base + offset * width + column)
                place = np.uint64(page * LANES + offset)  # Unsigned, or numba checks for a negative index.
                a = fma(splat(weights[0, place]), value, a)
                b = fma(splat(weights[1, place]), value, b)
                c = fma(splat(weights[2, place]), value, c)
                d = fma(splat(weights[3, place]), value, d)
            store(sums, column, a)
            store(sums, column + width, b)
            store(sums, column + 2 * width, c)
            store(sums, column + 3 * width, d)


@kernel(f"void({_HEADS}, {_PAGES}, {_PAGES}, i4[::1], i4[::1], i4[::1], i4[:,::1], f4, i8, f4, f4[::1], {_OUT}, i8)")
def attend(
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
    threads: int,
) -> None:
    group = query.shape[1] // keys.shape[1]
    for thread in prange(threads):
        queries = np.empty((query.shape[2], _ROWS), np.float32)
        scores = np.empty((_ROWS, block_table.shape[1] * LANES + LANES), np.float32)
        sums = np.empty((_ROWS, values.shape[3]), np.float32)
        norms = np.empty(_ROWS, np.float32)
        turn = 0  # Tiles are dealt to the threads in turn, which evens out long and short sequences.
        for sequence in range(len(slots)):
            blocks, start = block_table[slots[sequence]], query_starts[sequence]
            rows = (query_starts[sequence + 1] - start) * group
            for kv_head in range(keys.shape[1]):
                for tile in range(0, rows, _ROWS):
                    turn += 1
                    if turn % threads != thread:
                        continue
                    count = min(_ROWS, rows - tile)
                    first = max(0, positions[start + tile // group] + 1 - window)
                    end = positions[start + (tile + count - 1) // group] + 1
                    queries[:] = 0
                    for row in range(count):
                        token, head = start + (tile + row) // group, kv_head * group + (tile + row) % group
                        for feature in range(query.shape[2]):
                            queries[feature, row] = query[token, head, feature] * scale
                    _score(queries, keys, values, blocks, kv_head, first, end, scores)
                    for row in range(count):
                        token, head = start + (tile + row) // group, kv_head * group + (tile + row) % group
                        high = positions[token] + 1
                        low = max(0, high - window)
                        norms[row] = 1 / _softmax(scores[row], first, end, low, high, softcap, sinks[head])
                    _mix(scores, values, blocks, kv_head, first, end, sums)
                    for row in range(count):
                        token, head = start + (tile + row) // group, kv_head * group + (tile + row) % group
                        for feature in range(out.shape[2]):
                            out[token, head, feature] = sums[row, feature] * norms[row]


@compiled
def _rotate(heads: Array, cos: Array, sin: Array) -> None:
    half = heads.shape[1] // 2
    for head in range(heads.shape[0]):
        for feature in range(half):
            low, high = heads[head, feature], heads[head, feature + half]
            heads[head, feature] = low * cos[feature] - high * sin[feature]
            heads[head, feature + half] = high * cos[feature + half] + low * sin[feature + half]


@kernel(f"void({_HEADS}, {_HEADS}, {_HEADS}, f4[:,::1], f4[:,::1], i4[::1], {_PAGES}, {_PAGES})")
def rotate_and_store(
    query: Array, key: Array, value: Array, cos: Array, sin: Array, places: Array, keys: Array, values: Array
) -> None:
    """Rotates `query` and `key` in place, unless `cos` is empty."""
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
            for feature in range(value.shape[2]):
                values[block, head, offset, feature] = value[token, head, feature]
