"""A whole Llama-style decoder layer in one compiled call.

The weights push everything else out of the processor's caches, so Python between the kernels would cost a tenth of a
step.
"""

import numpy as np

from engine.kernels.cpu.attention import attend
from engine.kernels.cpu.bfloat16 import widened, write_back
from engine.kernels.cpu.cache_write import rotate_and_store
from engine.kernels.cpu.jit import Array, cached
from engine.kernels.cpu.matmul import PackedWeights, add_projection, project
from engine.kernels.cpu.norm import NormArrays, rms_norm, rms_norm_heads

BatchArrays = tuple[Array, Array, Array, Array, Array]
"""The slot mapping, positions, query starts, slots and block table of an `AttentionMetadata`."""
AttentionOptions = tuple[np.float32, int, np.float32, Array]
"""The scale, window, softcap and sinks of an `AttentionSpec`."""


@cached
def run_layer(
    hidden_states: Array,
    rotary: tuple[Array, Array],
    caches: tuple[Array, Array],
    batch: BatchArrays,
    matrices: tuple[PackedWeights, PackedWeights, PackedWeights, PackedWeights],
    norms: tuple[NormArrays, NormArrays, NormArrays],
    options: AttentionOptions,
    threads: int,
) -> None:
    """Add the outputs of attention and of the MLP to `hidden_states`, which is [tokens, width], in place.

    Those and `rotary` are float32 or bfloat16. Within the layer, only the operands of products are ever rounded.
    The last norm has a row of weights for each query head and each key head, or no rows if heads are not normalised.
    """
    hidden = widened(hidden_states)
    cos = widened(rotary[0])
    sin = widened(rotary[1])
    key_cache, value_cache = caches
    slot_mapping, positions, query_starts, slots, block_table = batch
    qkv_proj, out_proj, gate_up_proj, down_proj = matrices
    attention_norm, mlp_norm, head_norm = norms
    head_norm_weights, _ = head_norm
    scale, window, softcap, sinks = options
    tokens = len(hidden)
    kv_heads = key_cache.shape[1]
    head_size = cos.shape[1]

    normed = rms_norm(hidden, attention_norm)
    qkv = project(normed, qkv_proj, gated=False, threads=threads).reshape(tokens, -1, head_size)
    if len(head_norm_weights):
        rms_norm_heads(qkv, head_norm)
    query_heads = qkv.shape[1] - 2 * kv_heads
    query = qkv[:, :query_heads]
    key = qkv[:, query_heads : query_heads + kv_heads]
    value = qkv[:, query_heads + kv_heads :]
    rotate_and_store(query, key, value, cos, sin, slot_mapping, key_cache, value_cache)

    attended = np.empty((tokens, query_heads, head_size), np.float32)
    attend(
        qkv,  # `attend` needs a contiguous array, and reads only the query heads of it.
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
        attended,
        threads,
    )
    add_projection(hidden, attended.reshape(tokens, -1), out_proj, threads)

    normed = rms_norm(hidden, mlp_norm)
    activated = project(normed, gate_up_proj, gated=True, threads=threads)
    add_projection(hidden, activated, down_proj, threads)
    write_back(hidden_states, hidden)
