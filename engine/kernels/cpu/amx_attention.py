"""Attention's two matrix products, S = Q K^T and O = P V, with AMX. Their operands are bfloat16s."""

from engine.kernels.cpu import amx
from engine.kernels.cpu.jit import Array, inlined
from engine.kernels.cpu.pages import AMX_VALUE_FEATURES, page_items
from engine.kernels.cpu.simd import LANES, prefetch

PAGES_AT_ONCE = 4
"""Each of them has a register for its scores."""

_FIRST_SUMS, _SECOND_SUMS, _THIRD_SUMS, _FOURTH_SUMS = range(4)
_LEFT, _FIRST_RIGHT, _SECOND_RIGHT, _THIRD_RIGHT = range(4, 8)

_LANE_BYTES = 4
_KEY_TILE_ITEMS = amx.TILE_ROWS * LANES
_FEATURES_PER_TILE = 2 * amx.TILE_ROWS
_TOKEN_PAIRS_PER_PAGE = LANES // 2


@inlined
def _configure(config: Array, height: int, pairs: int) -> None:
    """Shape the registers for products of `height` rows, each of which sums over so many pairs of numbers."""
    amx.set_shape(config, _FIRST_SUMS, _FOURTH_SUMS, height, amx.ROW_BYTES)
    amx.set_shape(config, _LEFT, _LEFT, height, pairs * _LANE_BYTES)
    amx.set_shape(config, _FIRST_RIGHT, _THIRD_RIGHT, pairs, amx.ROW_BYTES)
    amx.configure(config)


@inlined
def _multiply_by_four(cache: Array, offsets: tuple[int, int, int, int], stride: int) -> None:
    """Multiply the left register by four tiles of the cache, each into its own sums."""
    first, second, third, fourth = offsets
    amx.load(_FIRST_RIGHT, cache, first, stride)
    amx.load(_SECOND_RIGHT, cache, second, stride)
    amx.load(_THIRD_RIGHT, cache, third, stride)
    amx.multiply(_FIRST_SUMS, _LEFT, _FIRST_RIGHT, cache)
    amx.load(_FIRST_RIGHT, cache, fourth, stride)
    amx.multiply(_SECOND_SUMS, _LEFT, _SECOND_RIGHT, cache)
    amx.multiply(_THIRD_SUMS, _LEFT, _THIRD_RIGHT, cache)
    amx.multiply(_FOURTH_SUMS, _LEFT, _FIRST_RIGHT, cache)


@inlined
def _store_and_clear_sums(target: Array, column: int) -> None:
    stride = target.shape[1]
    amx.store(_FIRST_SUMS, target, column, stride)
    amx.store(_SECOND_SUMS, target, column + LANES, stride)
    amx.store(_THIRD_SUMS, target, column + 2 * LANES, stride)
    amx.store(_FOURTH_SUMS, target, column + 3 * LANES, stride)
    amx.zero(_FIRST_SUMS)
    amx.zero(_SECOND_SUMS)
    amx.zero(_THIRD_SUMS)
    amx.zero(_FOURTH_SUMS)


@inlined
def _prefetch_pages(cache: Array, items: int, pages: Array, first_page: int) -> None:
    for page in range(first_page, first_page + PAGES_AT_ONCE):
        start = pages[page] * items
        for offset in range(start, start + items, LANES):
            prefetch(cache, offset)


@inlined
def compute_scores(
    config: Array,
    height: int,
    queries: Array,
    key_cache: Array,
    value_cache: Array,
    pages: Array,
    warm_end: int,
    first_key: int,
    end_key: int,
    scores: Array,
) -> None:
    """Do what `attention_products.compute_scores` does, for queries in bfloat16."""
    key_items = page_items(key_cache)
    value_items = page_items(value_cache)
    _configure(config, height, amx.TILE_ROWS)
    for page in range(first_key // LANES, (end_key + LANES - 1) // LANES, PAGES_AT_ONCE):
        for step in range(key_cache.shape[2]):
            start = step * _KEY_TILE_ITEMS
            offsets = (
                pages[page] * key_items + start,
                pages[page + 1] * key_items + start,
                pages[page + 2] * key_items + start,
                pages[page + 3] * key_items + start,
            )
            amx.load(_LEFT, queries, step * _FEATURES_PER_TILE, queries.shape[1])
            _multiply_by_four(key_cache, offsets, LANES)
        if page + 2 * PAGES_AT_ONCE > warm_end:
            _prefetch_pages(key_cache, key_items, pages, page + PAGES_AT_ONCE)
        if page + PAGES_AT_ONCE > warm_end:
            _prefetch_pages(value_cache, value_items, pages, page)
        _store_and_clear_sums(scores, page * LANES)


@inlined
def weigh_values(
    config: Array,
    height: int,
    weights: Array,
    value_cache: Array,
    pages: Array,
    first_key: int,
    end_key: int,
    outputs: Array,
) -> None:
    """Do what `attention_products.weigh_values` does, for weights in bfloat16."""
    width = value_cache.shape[3]
    _configure(config, height, _TOKEN_PAIRS_PER_PAGE)
    for column in range(0, width, AMX_VALUE_FEATURES):
        for page in range(first_key // LANES, (end_key + LANES - 1) // LANES):
            start = pages[page] * _TOKEN_PAIRS_PER_PAGE * width + column
            amx.load(_LEFT, weights, page * LANES, weights.shape[1])
            _multiply_by_four(value_cache, (start, start + LANES, start + 2 * LANES, start + 3 * LANES), width)
        _store_and_clear_sums(outputs, column)
