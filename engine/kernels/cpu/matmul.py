"""Matrix products with weights that are packed once.

Weights are cut into panels of 16 outputs, [panel, input, 16], which a tile of up to six rows reads
front to back. Steps with few rows wait for memory, so the next panel is fetched meanwhile, and weights
that are exactly bfloat16 are stored as such and widened in registers. The arithmetic is always float32.
"""

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from engine.kernels.cpu.lanes import LANES, Array, fma, kernel, load, prefetch, scalar, splat, store

_ROWS = 6  # With two weight vectors and an input, this fills AVX2's 16 registers.
_BLOCK_BYTES = 256 << 10  # of inputs, which stay in the L2 cache while every panel passes


def pack(weight: Tensor, bias: Tensor | None) -> tuple[Array, Array]:
    """Panels and bias, padded with zeros to whole panels."""
    outputs, inputs = weight.shape
    narrow = weight.bfloat16()
    exact = torch.equal(narrow.float(), weight)
    padded = torch.nn.functional.pad(narrow if exact else weight, (0, 0, 0, -outputs % LANES))
    offsets = np.zeros(len(padded), np.float32)
    if bias is not None:
        offsets[:outputs] = bias.numpy()
    if exact:  # in the order that `load` wants
        halves = padded.reshape(-1, 2, LANES // 2, inputs).permute(0, 3, 2, 1)
        return halves.contiguous().flatten(2).view(torch.int16).numpy(), offsets
    return padded.reshape(-1, LANES, inputs).transpose(1, 2).contiguous().numpy(), offsets


@njit(inline="always")  # so that `count` is a constant, and its branches vanish
def _tile(
    x: Array, panels: Array, bias: Array, out: Array, row: int, panel: int, count: int, ahead: int, pace: int
) -> None:
    inputs, outputs = x.shape[1], out.shape[1]
    a = b = c = d = e = f = load(bias, panel * LANES)
    for column in range(inputs):
        weights, place = load(panels, (panel * inputs + column) * LANES), row * inputs + column
        prefetch(panels, ahead + column * pace)
        a = fma(splat(scalar(x, place)), weights, a)
        if count > 1:
            b = fma(splat(scalar(x, place + inputs)), weights, b)
        if count > 2:
            c = fma(splat(scalar(x, place + 2 * inputs)), weights, c)
        if count > 3:
            d = fma(splat(scalar(x, place + 3 * inputs)), weights, d)
        if count > 4:
            e = fma(splat(scalar(x, place + 4 * inputs)), weights, e)
        if count > 5:
            f = fma(splat(scalar(x, place + 5 * inputs)), weights, f)
    sums = (a, b, c, d, e, f)
    for done in range(count):
        store(out, (row + done) * outputs + panel * LANES, sums[done])


@njit(cache=True, nogil=True)
def _panel(x: Array, panels: Array, bias: Array, out: Array, first: int, end: int, panel: int) -> None:
    inputs = x.shape[1]
    # The tiles share out the fetching of the next panel.
    ahead, pace = (panel + 1) * inputs * LANES, -(-LANES // -(-(end - first) // _ROWS))
    for row in range(first, end, _ROWS):
        left = end - row
        if left >= 6:
            _tile(x, panels, bias, out, row, panel, 6, ahead, pace)
        elif left == 5:
            _tile(x, panels, bias, out, row, panel, 5, ahead, pace)
        elif left == 4:
            _tile(x, panels, bias, out, row, panel, 4, ahead, pace)
        elif left == 3:
            _tile(x, panels, bias, out, row, panel, 3, ahead, pace)
        elif left == 2:
            _tile(x, panels, bias, out, row, panel, 2, ahead, pace)
        else:
            _tile(x, panels, bias, out, row, panel, 1, ahead, pace)
        ahead += inputs * pace


@kernel(*(f"void(f4[:,::1], {kind}[:,:,::1], f4[::1], f4[:,::1], i8)" for kind in ("f4", "i2")))
def multiply(x: Array, panels: Array, bias: Array, out: Array, threads: int) -> None:
    rows, inputs = x.shape
    block = max(1, _BLOCK_BYTES // (4 * inputs * _ROWS)) * _ROWS
    for thread in prange(threads):
        share = np.int64(thread)
        for first in range(0, rows, block):
            for panel in range(len(panels) * share // threads, len(panels) * (share + 1) // threads):
                _panel(x, panels, bias, out, first, min(rows, first + block), panel)
