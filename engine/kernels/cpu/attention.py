"""PagedAttention on the CPU. It reads the KV cache in place, for prefill and decode alike.

A block of the cache holds 16 tokens, as many as a SIMD vector has lanes. A page is one KV head's part of a block.

- The key cache is [block, KV head, width, 16 tokens]. One vector holds the same feature of all the keys in a page,
  so a score needs no sum across lanes.
- The value cache is [block, KV head, 16 tokens, width], with the width padded to whole rows of a register tile.

A task is one register tile. Its rows are (token, query head) pairs that share a KV head, and so share each key and
value that is loaded. It computes S = Q K^T for all its keys, then P = softmax(S), and then O = P V. Tasks are taken
one KV head at a time, so that a prefix which sequences share comes from memory once.
"""

import numpy as np
from numba import prange

from engine.kernels.cpu.cache_write import copy_scaled
from engine.kernels.cpu.jit import Array, compiled, inlined, parallel_kernel
from engine.kernels.cpu.simd import LANES, keep_lanes, load, maximum, prefetch, reduce_max, reduce_sum, splat, store
from engine.kernels.cpu.simd_math import exp
from engine.kernels.cpu.task_counters import claim_task, new_counters
from engine.kernels.cpu.tiles import TILE_HEIGHT, WIDE, Tile, for_any_height, join_row, load_row, rank1_update, zero_row

_PAGES_PER_TILE = WIDE // LANES
# A tile can end one page past a sequence's last, and it prefetches two more. The list of pages has room for them.
_LOOKAHEAD_PAGES = 3


@inlined
def _prefetch_pages(cache: Array, pages: Array, first_page: int, line: int) -> None:
    """Prefetch one cache line of each page of a tile. Blocks lie anywhere, so the processor cannot predict them."""
    for ahead in range(_PAGES_PER_TILE):
        page = pages[np.uint64(first_page + ahead)]  # An unsigned index spares numba's check for a negative one.
        prefetch(cache, page * cache.shape[2] * cache.shape[3] + line * LANES)


@for_any_height
def _compute_scores(
    zeros: Tile,
    queries: Array,
    key_cache: Array,
    value_cache: Array,
    pages: Array,
    warm_end: int,
    first_key: int,
    end_key: int,
    scores: Array,
) -> None:
    """Compute S = Q K^T into `scores`, which is [row, key position].

    Meanwhile it prefetches the next keys and these keys' values, except in the pages before `warm_end`, which the
    thread has just read.
    """
    width = key_cache.shape[2]
    for page in range(first_key // LANES, (end_key + LANES - 1) // LANES, _PAGES_PER_TILE):
        tile = zeros
        first_offset = pages[page] * width * LANES
        second_offset = pages[page + 1] * width * LANES
        is_cold = page + 2 * _PAGES_PER_TILE > warm_end
        for feature in range(width):
            if is_cold:
                _prefetch_pages(key_cache, pages, page + _PAGES_PER_TILE, feature)
                _prefetch_pages(value_cache, pages, page, feature)
            first_keys = load(key_cache, first_offset + feature * LANES)
            second_keys = load(key_cache, second_offset + feature * LANES)
            tile = rank1_update(tile, queries, feature, width, join_row(first_keys, second_keys))
        for row in range(len(tile)):
            store(scores, row * scores.shape[1] + page * LANES, tile[row])


@inlined
def _softmax(
    scores: Array, first_key: int, end_key: int, first_visible: int, end_visible: int, softcap: float, sink: float
) -> float:
    """Turn one row's scores into the softmax's numerators in place, and return its denominator.

    The keys from `first_key` to `end_key` are those of the whole tile. The ones that this row cannot see get zero.
    The attention sink is one more logit, which counts only in the denominator.
    """
    start = first_key // LANES * LANES
    end = (end_key + LANES - 1) // LANES * LANES
    if softcap:
        for key in range(start, end, LANES):
            exp_2x = exp(load(scores, key) * splat(2 / softcap))
            tanh_x = (exp_2x - splat(1)) / (exp_2x + splat(1))
            store(scores, key, tanh_x * splat(softcap))

    for key in range(start, end, LANES):
        if key < first_visible or key + LANES > end_visible:
            masked = keep_lanes(load(scores, key), first_visible - key, end_visible - key, -np.inf)
            store(scores, key, masked)

    maxima = splat(sink)
    for key in range(start, end, LANES):
        maxima = maximum(maxima, load(scores, key))
    row_max = reduce_max(maxima)

    sums = splat(0)
    for key in range(start, end, LANES):
        numerators = exp(load(scores, key) - splat(row_max))
        store(scores, key, numerators)
        sums = sums + numerators
    row_sum = reduce_sum(sums)
    sink_numerator = np.exp(sink - row_max) if sink > -np.inf else 0
    return float(row_sum + sink_numerator)


@for_any_height
def _weigh_values(
    zeros: Tile, weights: Array, value_cache: Array, pages: Array, first_key: int, end_key: int, outputs: Array
) -> None:
    """Compute O = P V into `outputs`, which is [row, padded width]. `weights` is P, [row, key position]."""
    width = value_cache.shape[3]
    for column in range(0, width, WIDE):
        tile = zeros
        for page in range(first_key // LANES, (end_key + LANES - 1) // LANES):
            page_offset = pages[page] * LANES * width + column
            for token in range(min(LANES, end_key - page * LANES)):
                value = load_row(value_cache, page_offset + token * width)
                tile = rank1_update(tile, weights, page * LANES + token, weights.shape[1], value)
        for row in range(len(tile)):
            store(outputs, row * width + column, tile[row])


@compiled
def _fill_with_zeros(array: Array) -> None:
    """In the body of a parallel kernel, this one statement would wake every thread."""
    array[:] = 0


@compiled
def _list_tiles(query_starts: Array, group_size: int) -> Array:
    """Return [tiles, 2]: each tile's sequence and first row. Row r is head `r % group_size` of token `r // group_size`.

    `group_size` is the number of query heads that share a KV head.
    """
    most_tiles = query_starts[-1] * group_size // TILE_HEIGHT + len(query_starts)
    tiles = np.empty((most_tiles, 2), np.int64)
    count = 0
    for sequence in range(len(query_starts) - 1):
        first_row = query_starts[sequence] * group_size
        end_row = query_starts[sequence + 1] * group_size
        for row in range(first_row, end_row, TILE_HEIGHT):
            tiles[count, 0] = sequence
            tiles[count, 1] = row
            count += 1
    return tiles[:count]


@compiled
def _attend_on_thread(
    query: Array,
    key_cache: Array,
    value_cache: Array,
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
    counters: Array,
) -> None:
    """Claim and compute tasks until none is left. There is a task for each KV head and each of `tiles`."""
    kv_heads = key_cache.shape[1]
    group_size = out.shape[1] // kv_heads
    queries = np.empty((TILE_HEIGHT, query.shape[2]), np.float32)
    outputs = np.empty((TILE_HEIGHT, value_cache.shape[3]), np.float32)
    pages = np.full(block_table.shape[1] + _LOOKAHEAD_PAGES, -1)  # Where each page of the sequence is in the cache.
    normalizers = np.empty(TILE_HEIGHT, np.float32)
    scores = np.empty((TILE_HEIGHT, len(pages) * LANES), np.float32)

    while True:
        task = claim_task(counters, 0)
        if task >= kv_heads * len(tiles):
            return
        kv_head = task // len(tiles)
        sequence, first_row = tiles[task % len(tiles)]
        height = min(TILE_HEIGHT, query_starts[sequence + 1] * group_size - first_row)
        first_key = max(0, positions[first_row // group_size] + 1 - window)
        end_key = positions[(first_row + height - 1) // group_size] + 1

        # The pages that this task shares with the thread's previous one are still in the processor's cache.
        last_page = (end_key - 1) // LANES
        warm_end = first_key // LANES
        for page in range(first_key // LANES, last_page + 1 + _LOOKAHEAD_PAGES):
            block = block_table[slots[sequence], min(page, last_page)]
            page_in_cache = block * kv_heads + kv_head
            warm_end += pages[page] == page_in_cache
            pages[page] = page_in_cache

        for row in range(height):
            token = (first_row + row) // group_size
            head = kv_head * group_size + (first_row + row) % group_size
            copy_scaled(query[token, head], np.float32(scale), queries[row])
        zeros = zero_row(key_cache)
        _compute_scores(height, zeros, queries, key_cache, value_cache, pages, warm_end, first_key, end_key, scores)

        for row in range(height):
            token = (first_row + row) // group_size
            head = kv_head * group_size + (first_row + row) % group_size
            end_visible = positions[token] + 1
            first_visible = max(0, end_visible - window)
            denominator = _softmax(scores[row], first_key, end_key, first_visible, end_visible, softcap, sinks[head])
            normalizers[row] = 1 / denominator

        _weigh_values(height, zeros, scores, value_cache, pages, first_key, end_key, outputs)
        for row in range(height):
            token = (first_row + row) // group_size
            head = kv_head * group_size + (first_row + row) % group_size
            copy_scaled(outputs[row], normalizers[row], out[token, head])


@parallel_kernel(
    [
        "f4[:,:,::1]",  # query: [tokens, at least the query heads, key width]
        "f4[:,:,:,::1]",  # key_cache
        "f4[:,:,:,::1]",  # value_cache
        "i4[::1]",  # positions: [tokens]
        "i4[::1]",  # query_starts: [sequences + 1]
        "i4[::1]",  # slots: [sequences]
        "i4[:,::1]",  # block_table: [slots, blocks]
        "f4",  # scale
        "i8",  # window
        "f4",  # softcap, or 0 for none
        "f4[::1]",  # sinks: [query heads], with -inf for none
        "f4[:,:,::1]",  # out: [tokens, query heads, value width]
        "i8",  # threads
    ]
)
def attend(
    query: Array,
    key_cache: Array,
    value_cache: Array,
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
    """Write causal attention into `out`, and zeros for padding tokens. Heads that only `query` has are ignored."""
    _fill_with_zeros(out[query_starts[-1] :])
    group_size = out.shape[1] // key_cache.shape[1]
    tiles = _list_tiles(query_starts, group_size)
    counters = new_counters(1)
    for _ in prange(threads):
        _attend_on_thread(
            query,
            key_cache,
            value_cache,
            positions,
            query_starts,
            slots,
            block_table,
            scale,
            window,
            softcap,
            sinks,
            out,
            tiles,
            counters,
        )
