"""Matrix products with weights that are packed once.

Weights are cut into panels, [panel, input, WIDE outputs], which a tile reads front to back. Steps with
few rows wait for memory, so the next panel is fetched meanwhile, and weights that are exactly bfloat16 are
stored as such and widened in registers. The arithmetic is float32, unless the weights are quantised.
"""

from typing import Any

import numpy as np
import torch
from numba import prange, types
from numba.extending import overload
from torch import Tensor

from engine.kernels.cpu.lanes import (
    LANES,
    Array,
    cached,
    claim,
    compiled,
    counters,
    inlined,
    largest,
    load,
    maximum,
    parallel,
    prefetch,
    splat,
    store,
    total,
)
from engine.kernels.cpu.tiles import ROWS, WIDE, Tile, add_products, for_any_height, load_row, scaled, zeros_like

_BLOCK_BYTES = 256 << 10  # of inputs, which stay in the L2 cache while every panel passes
_HELPED = 2
_MOST_WEIGHT, _MOST_INPUT = 127, 32767


Packed = tuple[Array, Array, Array, int]
"""Panels, scales and bias, padded with zeros to whole panels, and the outputs without that padding."""


def pack(weight: Tensor, bias: Tensor | None, quantize: bool) -> Packed:
    """Quantised weights are int8s with a scale for each output, and a panel holds them in pairs of inputs."""
    outputs, inputs = weight.shape
    weight = torch.nn.functional.pad(weight, (0, inputs % 2 * quantize, 0, -outputs % WIDE))
    scales, offsets = torch.ones(len(weight)), torch.zeros(len(weight))
    if bias is not None:
        offsets[:outputs] = bias
    if quantize:
        scales = weight.abs().amax(1).clamp(min=1e-30) / _MOST_WEIGHT
        panels = (weight / scales[:, None]).round().to(torch.int8).reshape(-1, WIDE, -(-inputs // 2), 2).transpose(1, 2)
    elif torch.equal((narrow := weight.bfloat16()).float(), weight):
        panels = narrow.view(torch.int16).reshape(-1, 2, WIDE // 2, inputs).permute(0, 3, 2, 1)
    else:
        panels = weight.reshape(-1, WIDE, inputs).transpose(1, 2)
    return panels.contiguous().flatten(2).numpy(), scales.numpy(), offsets.numpy(), outputs


@inlined
def _extent(row: Array) -> tuple[float, float]:
    """The largest magnitude, and the sum of all."""
    whole = len(row) // LANES * LANES
    peaks = sums = splat(0)
    for column in range(0, whole, LANES):
        sizes = maximum(load(row, column), splat(0) - load(row, column))
        peaks, sums = maximum(peaks, sizes), sums + sizes
    peak, mass = largest(peaks), total(sums)
    for column in range(whole, len(row)):
        peak, mass = max(peak, abs(row[column])), mass + abs(row[column])
    return peak, mass


@parallel
def _quantize_rows(x: Array) -> tuple[Array, Array]:
    """Pairs of int16s, so that the few huge activations of a language model cost the others no precision."""
    rows, inputs = x.shape
    shorts, scales = np.empty((rows, inputs + inputs % 2), np.int16), np.empty(rows, np.float32)
    for row in prange(rows):
        source, target = x[row], shorts[row]
        peak, mass = _extent(source)
        # The second bound keeps a sum of products within an int32, whichever way each input is rounded.
        scales[row] = max(peak / _MOST_INPUT, mass / (2**31 / (_MOST_WEIGHT + 1) - inputs), 1e-30)
        factor = np.float32(1) / scales[row]
        for column in range(inputs):
            target[column] = np.int32(np.rint(source[column] * factor))
    return shorts.view(np.int32), scales


def _inputs_for(panels: Array, x: Array) -> Any:
    """The rows as the panels want them, and their scales, if any. numba compiles the overload in its place."""


@overload(_inputs_for, strict=False)
def _(panels: Any, x: Any) -> Any:
    if panels.dtype == types.int8:
        return lambda panels, x: _quantize_rows(x)
    return lambda panels, x: (x, np.empty(0, np.float32))


@for_any_height
def _tile(
    tile: Tile, x: Array, x_scales: Array, weights: Packed, out: Array, row: int, panel: int, ahead: int, pace: int
) -> None:
    (panels, scales, bias, _), inputs = weights, x.shape[1]
    for done in range(len(tile)):  # A wide output, such as the logits, is in no cache.
        for column in range(0, WIDE + 1, LANES):
            prefetch(out, (row + done) * out.shape[1] + panel * WIDE + column)
    for column in range(inputs):
        prefetch(panels, ahead + column * pace)
        factors = load_row(panels, (panel * inputs + column) * panels.shape[2])
        tile = add_products(tile, x, row * inputs + column, inputs, factors)
    for done in range(len(tile)):
        sums = scaled(tile[done], x_scales[row + done] if len(x_scales) else np.float32(1))
        sums = sums * load_row(scales, panel * WIDE) + load_row(bias, panel * WIDE)
        store(out, (row + done) * out.shape[1] + panel * WIDE, sums)


@inlined
def _panel(x: Array, x_scales: Array, weights: Packed, out: Array, first: int, end: int, panel: int) -> None:
    _, inputs, width = weights[0].shape
    # The tiles share out the fetching of the next panel.
    ahead, pace = (panel + 1) * inputs * width, -(-width // -(-(end - first) // ROWS))
    for row in range(first, end, ROWS):
        _tile(end - row, zeros_like(x), x, x_scales, weights, out, row, panel, ahead, pace)
        ahead += inputs * pace


@compiled
def _share(
    x: Array, x_scales: Array, panels: Array, scales: Array, bias: Array, out: Array, claimed: Array, thread: int
) -> None:
    """A thread's own panels, and then what is left of its neighbours'."""
    (rows, inputs), threads, weights = x.shape, len(claimed), (panels, scales, bias, 0)
    block = max(1, _BLOCK_BYTES // (4 * inputs * ROWS)) * ROWS
    for turn in range(min(threads, 1 + _HELPED)):
        owner = (thread + turn) % threads
        lowest = len(panels) * owner // threads
        count = len(panels) * (owner + 1) // threads - lowest
        while True:
            task = claim(claimed, owner)
            if task >= count * -(-rows // block):
                break
            first = task // count * block
            _panel(x, x_scales, weights, out, first, min(rows, first + block), lowest + task % count)


@parallel
def _multiply(x: Array, x_scales: Array, panels: Array, scales: Array, bias: Array, out: Array, threads: int) -> None:
    claimed = counters(threads)
    for thread in prange(threads):
        _share(x, x_scales, panels, scales, bias, out, claimed, np.int64(thread))


@cached
def project(x: Array, weights: Packed, threads: int) -> Array:
    """`x @ weight.T + bias`, for [rows, inputs]."""
    panels, scales, bias, outputs = weights
    out = np.empty((len(x), len(bias)), np.float32)
    rows, row_scales = _inputs_for(panels, x)
    _multiply(rows, row_scales, panels, scales, bias, out, threads)
    return out if outputs == len(bias) else out[:, :outputs].copy()
