"""A Llama-style layer in one compiled call.

The weights push all else out of the processor's caches, so Python between the kernels would cost a tenth of a step.
"""

import numpy as np

from engine.kernels.cpu.attention import attend, rotate_and_store
from engine.kernels.cpu.lanes import Array, cached
from engine.kernels.cpu.matmul import Packed, add_projection, project
from engine.kernels.cpu.rows import Norm, norm_heads, rms_norm


@cached
def run_layer(
    hidden: Array,
    angles: tuple[Array, Array],
    pages: tuple[Array, Array],
    batch: tuple[Array, Array, Array, Array, Array],
    matrices: tuple[Packed, Packed, Packed, Packed],
    norms: tuple[Norm, Norm, Norm],
    options: tuple[float, int, float, Array],
    threads: int,
) -> None:
    """The last norm has a row of weights for each head of the queries and keys, or none."""
    qkv, out, gate_up, down = matrices
    tokens, kv_heads, width = len(hidden), pages[0].shape[1], pages[0].shape[2]
    heads = project(rms_norm(hidden, norms[0]), qkv, False, threads).reshape(tokens, -1, width)
    if len(norms[2][0]):
        norm_heads(heads, norms[2])
    count = heads.shape[1] - 2 * kv_heads
    query, key, value = heads[:, :count], heads[:, count : count + kv_heads], heads[:, count + kv_heads :]
    rotate_and_store(query, key, value, angles[0], angles[1], batch[0], pages[0], pages[1])
    mixed = np.empty((tokens, count, width), np.float32)
    attend(heads, *pages, *batch[1:], *options, mixed, threads)
    add_projection(hidden, mixed.reshape(tokens, -1), out, threads)
    add_projection(hidden, project(rms_norm(hidden, norms[1]), gate_up, True, threads), down, threads)
