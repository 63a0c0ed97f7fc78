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
    silu,
    splat,
    store,
    total,
)
from engine.kernels.cpu.tiles import ROWS, WIDE, Tile, add_products, for_any_height, load_row, scaled, zeros_like

_BLOCK_BYTES = 256 << 10  # of inputs, which stay in the L2 cache while every panel passes
_HELPED = 2
_MOST_WEIGHT, _MOST_INPUT = 127, 32767
_STORE, _ADD, _GATE = range(3)
"""What becomes of a tile's sums. A pass of its own would move every row between the cores once more."""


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


def pack_gated(weight: Tensor, bias: Tensor | None, quantize: bool) -> Packed:
    """For a gate's outputs followed by those that it gates. Their panels take turns."""
    outputs = len(weight) // 2

    def in_turns(matrix: Tensor) -> Tensor:
        halves = torch.nn.functional.pad(matrix.reshape(2, outputs, -1), (0, 0, 0, -outputs % WIDE))
        return halves.reshape(2, -1, WIDE, halves.shape[2]).transpose(0, 1).flatten(0, 2)

    return *pack(in_turns(weight), None if bias is None else in_turns(bias)[:, 0], quantize)[:3], outputs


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
    tile: Tile,
    x: Array,
    x_scales: Array,
    weights: Packed,
    out: Array,
    ending: int,
    row: int,
    panel: int,
    ahead: int,
    pace: int,
) -> None:
    (panels, scales, bias, _), inputs = weights, x.shape[1]
    corner = row * out.shape[1] + (panel // 2 if ending == _GATE else panel) * WIDE
    for done in range(len(tile)):  # A wide output, such as the logits, is in no cache.
        for column in range(0, WIDE + 1, LANES):
            prefetch(out, corner + done * out.shape[1] + column)
    for column in range(inputs):
        prefetch(panels, ahead + column * pace)
        factors = load_row(panels, (panel * inputs + column) * panels.shape[2])
        tile = add_products(tile, x, row * inputs + column, inputs, factors)
    for done in range(len(tile)):
        sums = scaled(tile[done], x_scales[row + done] if len(x_scales) else np.float32(1))
        sums, place = sums * load_row(scales, panel * WIDE) + load_row(bias, panel * WIDE), corner + done * out.shape[1]
        if ending == _ADD:
            sums = load_row(out, place) + sums
        elif ending == _GATE:
            sums = load_row(out, place) * sums if panel % 2 else silu(sums)
        store(out, place, sums)


@inlined
def _panel(
    x: Array, x_scales: Array, weights: Packed, out: Array, ending: int, first: int, end: int, panel: int
) -> None:
    _, inputs, width = weights[0].shape
    # The tiles share out the fetching of the next panel.
    ahead, pace = (panel + 1) * inputs * width, -(-width // -(-(end - first) // ROWS))
    for row in range(first, end, ROWS):
        _tile(end - row, zeros_like(x), x, x_scales, weights, out, ending, row, panel, ahead, pace)
        ahead += inputs * pace


@compiled
def _share(
    x: Array,
    x_scales: Array,
    panels: Array,
    scales: Array,
    bias: Array,
    out: Array,
    ending: int,
    claimed: Array,
    thread: int,
) -> None:
    """A thread's own strips of the output, and then what is left of its neighbours'."""
    (rows, inputs), threads, weights = x.shape, len(claimed), (panels, scales, bias, 0)
    block, strips = max(1, _BLOCK_BYTES // (4 * inputs * ROWS)) * ROWS, out.shape[1] // WIDE
    span = len(panels) // strips
    for turn in range(min(threads, 1 + _HELPED)):
        owner = (thread + turn) % threads
        lowest = strips * owner // threads
        count = strips * (owner + 1) // threads - lowest
        while True:
            task = claim(claimed, owner)
            if task >= count * -(-rows // block):
                break
            first, strip = task // count * block, lowest + task % count
            for panel in range(strip * span, (strip + 1) * span):
                _panel(x, x_scales, weights, out, ending, first, min(rows, first + block), panel)


@parallel
def _multiply(
    x: Array, x_scales: Array, panels: Array, scales: Array, bias: Array, out: Array, ending: int, threads: int
) -> None:
    claimed = counters(threads)
    for thread in prange(threads):
        _share(x, x_scales, panels, scales, bias, out, ending, claimed, np.int64(thread))


@cached
def project(x: Array, weights: Packed, gated: bool, threads: int) -> Array:
    """`x @ weight.T + bias`, for [rows, inputs]. With weights from `pack_gated`, it is `silu(gate) * up`."""
    panels, scales, bias, outputs = weights
    out = np.empty((len(x), len(bias) // (1 + gated)), np.float32)
    rows, row_scales = _inputs_for(panels, x)
    _multiply(rows, row_scales, panels, scales, bias, out, _GATE if gated else _STORE, threads)
    return out if outputs == out.shape[1] else out[:, :outputs].copy()


@compiled
def add_projection(target: Array, x: Array, weights: Packed, threads: int) -> None:
    panels, scales, bias, outputs = weights
    if outputs == len(bias):
        rows, row_scales = _inputs_for(panels, x)
        _multiply(rows, row_scales, panels, scales, bias, target, np.int64(_ADD), threads)
    else:  # The last panel would reach into the next row.
        target += project(x, weights, np.bool_(False), threads)
