"""Matrix products on the CPU, `x @ weight.T + bias`, with weights that are packed once at load.

The loops are those of BLIS. The weights are packed into panels of WIDE outputs, [panel, input, WIDE], which the
micro-kernel reads from front to back. The rows of `x` are cut into blocks that stay in the L2 cache while the panels
pass, and each block into register tiles.

A step with few rows is bound by memory bandwidth. So the next panel is prefetched while this one is multiplied, and
weights that are exactly bfloat16 are stored as such and widened in registers. The arithmetic is float32, unless the
weights are quantised.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn import functional

from engine.kernels.cpu.jit import Array, cached, compiled, inlined, parallel
from engine.kernels.cpu.quantize import INT8_MAX, SMALLEST_SCALE, quantize_if_needed
from engine.kernels.cpu.simd import LANES, prefetch, store
from engine.kernels.cpu.simd_math import silu
from engine.kernels.cpu.task_counters import claim_task, new_counters
from engine.kernels.cpu.tiles import (
    TILE_HEIGHT,
    WIDE,
    Tile,
    for_any_height,
    load_row,
    rank1_update,
    scale_row,
    zero_row,
)

_ROW_BLOCK_BYTES = 256 << 10
_INPUT_BYTES = 4  # An input is a float32, or a pair of int16s.
_NEIGHBOURS_TO_STEAL_FROM = 2

# The epilogue is what becomes of a tile's sums. As a pass of its own, it would move every row between the cores again.
_STORE = 0  # out = sums
_ADD = 1  # out += sums
_GATE = 2  # out = silu(the sums of an even panel) * the sums of the next panel

PackedWeights = tuple[Array, Array, Array, int]
"""The panels, each output's scale and each output's bias, all padded with zero weights to whole panels, and then the
number of outputs without that padding."""


def pack(weight: Tensor, bias: Tensor | None, quantize: bool) -> PackedWeights:
    """Pack an [outputs, inputs] weight into panels, in the layouts that `tiles.load_row` reads."""
    outputs, inputs = weight.shape
    extra_inputs = inputs % 2 if quantize else 0
    extra_outputs = -outputs % WIDE
    weight = functional.pad(weight, (0, extra_inputs, 0, extra_outputs))
    scales = torch.ones(len(weight))
    padded_bias = torch.zeros(len(weight))
    if bias is not None:
        padded_bias[:outputs] = bias

    if quantize:
        scales = weight.abs().amax(1).clamp(min=SMALLEST_SCALE) / INT8_MAX
        int8s = (weight / scales[:, None]).round().to(torch.int8)
        input_pairs = (inputs + extra_inputs) // 2
        panels = int8s.reshape(-1, WIDE, input_pairs, 2).transpose(1, 2)  # [panel, pair, output, input of the pair]
    else:
        panels = _float_panels(weight)
    return panels.contiguous().flatten(2).numpy(), scales.numpy(), padded_bias.numpy(), outputs


def _float_panels(weight: Tensor) -> Tensor:
    inputs = weight.shape[1]
    bfloat16s = weight.bfloat16()
    if torch.equal(bfloat16s.float(), weight):
        halves = bfloat16s.view(torch.int16).reshape(-1, 2, WIDE // 2, inputs)
        return halves.permute(0, 3, 2, 1)  # [panel, input, output of the half, half]
    return weight.reshape(-1, WIDE, inputs).transpose(1, 2)  # [panel, input, output]


def pack_gated(weight: Tensor, bias: Tensor | None, quantize: bool) -> PackedWeights:
    """Pack a weight whose rows are the gate projection's and then the up projection's. Their panels alternate."""
    outputs = len(weight) // 2

    def interleave(matrix: Tensor) -> Tensor:
        halves = functional.pad(matrix.reshape(2, outputs, -1), (0, 0, 0, -outputs % WIDE))
        by_panel = halves.reshape(2, -1, WIDE, halves.shape[2])
        return by_panel.transpose(0, 1).flatten(0, 2)

    if bias is not None:
        bias = interleave(bias).squeeze(1)
    panels, scales, padded_bias, _ = pack(interleave(weight), bias, quantize)
    return panels, scales, padded_bias, outputs


@inlined
def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@for_any_height
def _micro_kernel(
    tile: Tile,
    x: Array,
    x_scales: Array,
    weights: tuple[Array, Array, Array],
    out: Array,
    epilogue: int,
    first_row: int,
    panel: int,
    prefetch_offset: int,
    prefetch_stride: int,
) -> None:
    """Multiply one tile's rows of `x` by one panel, starting from a tile of zeros, and apply the epilogue."""
    panels, scales, bias = weights
    inputs = x.shape[1]
    out_stride = out.shape[1]
    strip = panel // 2 if epilogue == _GATE else panel
    tile_offset = first_row * out_stride + strip * WIDE

    # A wide output, such as the logits, is in no cache.
    for row in range(len(tile)):
        for column in range(0, WIDE + 1, LANES):
            prefetch(out, tile_offset + row * out_stride + column)

    for column in range(inputs):
        prefetch(panels, prefetch_offset + column * prefetch_stride)
        weight_row = load_row(panels, (panel * inputs + column) * panels.shape[2])
        tile = rank1_update(tile, x, first_row * inputs + column, inputs, weight_row)

    for row in range(len(tile)):
        x_scale = x_scales[first_row + row] if len(x_scales) else np.float32(1)
        sums = scale_row(tile[row], x_scale)
        sums = sums * load_row(scales, panel * WIDE) + load_row(bias, panel * WIDE)
        offset = tile_offset + row * out_stride
        if epilogue == _ADD:
            sums = load_row(out, offset) + sums
        elif epilogue == _GATE:
            is_up_panel = panel % 2
            sums = load_row(out, offset) * sums if is_up_panel else silu(sums)
        store(out, offset, sums)


@inlined
def _macro_kernel(
    x: Array,
    x_scales: Array,
    weights: tuple[Array, Array, Array],
    out: Array,
    epilogue: int,
    first_row: int,
    end_row: int,
    panel: int,
) -> None:
    """Multiply one block of rows by one panel, tile by tile. Each tile prefetches an equal part of the next panel."""
    panels, _, _ = weights
    _, inputs, panel_width = panels.shape
    tile_count = _ceil_div(end_row - first_row, TILE_HEIGHT)
    prefetch_offset = (panel + 1) * inputs * panel_width
    prefetch_stride = _ceil_div(panel_width, tile_count)
    for row in range(first_row, end_row, TILE_HEIGHT):
        height = end_row - row
        zeros = zero_row(x)
        _micro_kernel(height, zeros, x, x_scales, weights, out, epilogue, row, panel, prefetch_offset, prefetch_stride)
        prefetch_offset += inputs * prefetch_stride


@compiled
def _multiply_on_thread(
    x: Array,
    x_scales: Array,
    panels: Array,
    scales: Array,
    bias: Array,
    out: Array,
    epilogue: int,
    counters: Array,
    thread: int,
) -> None:
    """Compute a thread's own strips of the output, and then steal what is left of its neighbours' strips.

    A strip is WIDE columns of the output, and a task is one block of rows of one strip.
    """
    rows, inputs = x.shape
    threads = len(counters)
    weights = (panels, scales, bias)
    tiles_per_block = max(1, _ROW_BLOCK_BYTES // (_INPUT_BYTES * inputs * TILE_HEIGHT))
    rows_per_block = tiles_per_block * TILE_HEIGHT
    row_blocks = _ceil_div(rows, rows_per_block)
    strips = out.shape[1] // WIDE
    panels_per_strip = len(panels) // strips

    for distance in range(min(threads, 1 + _NEIGHBOURS_TO_STEAL_FROM)):
        queue = (thread + distance) % threads
        first_strip = strips * queue // threads
        strip_count = strips * (queue + 1) // threads - first_strip
        while True:
            task = claim_task(counters, queue)
            if task >= strip_count * row_blocks:
                break
            first_row = task // strip_count * rows_per_block
            end_row = min(rows, first_row + rows_per_block)
            strip = first_strip + task % strip_count
            for panel in range(strip * panels_per_strip, (strip + 1) * panels_per_strip):
                _macro_kernel(x, x_scales, weights, out, epilogue, first_row, end_row, panel)


@parallel
def _multiply(
    x: Array, x_scales: Array, panels: Array, scales: Array, bias: Array, out: Array, epilogue: int, threads: int
) -> None:
    counters = new_counters(threads)
    for thread in prange(threads):
        _multiply_on_thread(x, x_scales, panels, scales, bias, out, epilogue, counters, np.int64(thread))


@cached
def project(x: Array, weights: PackedWeights, gated: bool, threads: int) -> Array:
    """Return `x @ weight.T + bias` for [rows, inputs]. If `gated`, return `silu(gate) * up`: see `pack_gated`."""
    panels, scales, bias, outputs = weights
    if gated:
        epilogue = _GATE
        padded_outputs = len(bias) // 2
    else:
        epilogue = _STORE
        padded_outputs = len(bias)
    out = np.empty((len(x), padded_outputs), np.float32)
    rows, row_scales = quantize_if_needed(panels, x)
    # As a plain int64, a constant does not make numba compile the function again for that one value.
    _multiply(rows, row_scales, panels, scales, bias, out, np.int64(epilogue), threads)
    if outputs == padded_outputs:
        return out
    return out[:, :outputs].copy()


@compiled
def add_projection(target: Array, x: Array, weights: PackedWeights, threads: int) -> None:
    """Add `x @ weight.T + bias` to `target` in place, as a residual connection does."""
    panels, scales, bias, outputs = weights
    if outputs == len(bias):
        rows, row_scales = quantize_if_needed(panels, x)
        _multiply(rows, row_scales, panels, scales, bias, target, np.int64(_ADD), threads)
    else:  # The padding of the last panel would reach into the target's next row.
        target += project(x, weights, np.bool_(False), threads)
