"""The `Kernels` interface on the CPU. It takes tensors, and runs compiled functions over their memory."""

import math

import numba
import numpy as np
import torch
from torch import Tensor

from engine.config import BLOCK_TOKENS
from engine.kernels.cpu import attention, cache_write, matmul, sampling
from engine.kernels.cpu.jit import Array
from engine.kernels.cpu.layer import AttentionOptions, BatchArrays, run_layer
from engine.kernels.cpu.norm import NormArrays
from engine.kernels.cpu.simd import LANES
from engine.kernels.cpu.tiles import WIDE
from engine.kernels.inputs import (
    AttentionMetadata,
    AttentionSpec,
    KvShape,
    LayerMatrices,
    LayerSpec,
    Pages,
    Rotary,
    SamplingBatch,
    with_contiguous_heads,
)
from engine.kernels.reference import Kernels, Layer, Projection

# Compiled functions take one type for each argument, so these values stand in for None.
_NO_ROWS = np.empty((0, 0), np.float32)
_NO_WINDOW = 2**31
_NO_SOFTCAP = 0.0


class CpuKernels(Kernels):
    """Float32 kernels compiled by numba. With `quantize`, the weights of matrix products are int8."""

    name = "cpu"
    quantizes_head = True

    def __init__(self, threads: int, quantize: bool = False) -> None:
        self.quantize = quantize
        self._threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        self._last_batch: AttentionMetadata | None = None
        self._last_batch_arrays: BatchArrays
        numba.set_num_threads(self._threads)
        torch.set_num_threads(threads)  # When numba starts, it resets the thread count that the two share.

    def new_pages(self, blocks: int, shape: KvShape, dtype: torch.dtype, device: torch.device) -> Pages:
        # The kernels compute on the unused part of a block too, and garbage there could be denormal, which is slow.
        # Zeros cost nothing at first, because numpy's take memory only once they are written to.
        padded_value_width = math.ceil(shape.value_width / WIDE) * WIDE
        keys = _aligned_zeros((blocks, shape.heads, shape.key_width, BLOCK_TOKENS))
        values = _aligned_zeros((blocks, shape.heads, BLOCK_TOKENS, padded_value_width))
        return Pages(keys, values, shape)

    def store(
        self, query: Tensor, key: Tensor, value: Tensor, rotary: Rotary | None, pages: Pages, batch: AttentionMetadata
    ) -> Tensor:
        query = with_contiguous_heads(query)
        key = with_contiguous_heads(key)
        value = with_contiguous_heads(value)
        cos, sin = _rotary_arrays(rotary)
        slot_mapping, *_ = self._batch_arrays(batch)
        key_cache, value_cache = _cache_arrays(pages)
        cache_write.rotate_and_store(
            query.numpy(), key.numpy(), value.numpy(), cos, sin, slot_mapping, key_cache, value_cache
        )
        return query

    def attend(self, query: Tensor, pages: Pages, batch: AttentionMetadata, spec: AttentionSpec) -> Tensor:
        tokens, heads, _ = query.shape
        key_cache, value_cache = _cache_arrays(pages)
        _, positions, query_starts, slots, block_table = self._batch_arrays(batch)
        scale, window, softcap, sinks = _attention_options(spec, heads)
        out = np.empty((tokens, heads, pages.shape.value_width), np.float32)
        attention.attend(
            query.contiguous().numpy(),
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
            self._threads,
        )
        return torch.from_numpy(out)

    def projection(self, weight: Tensor, bias: Tensor | None, exact: bool = False) -> Projection:
        outputs, inputs = weight.shape
        quantize = self.quantize and not exact
        packed = matmul.pack(weight, bias, quantize)

        def project(x: Tensor) -> Tensor:
            rows = x.contiguous().numpy().reshape(-1, inputs)
            out = matmul.project(rows, packed, gated=False, threads=self._threads)
            return torch.from_numpy(out).view(*x.shape[:-1], outputs)

        return project

    def layer(self, spec: LayerSpec, matrices: LayerMatrices) -> Layer:
        packed = (
            matmul.pack(matrices.qkv.weight, matrices.qkv.bias, self.quantize),
            matmul.pack(matrices.out.weight, matrices.out.bias, self.quantize),
            matmul.pack_gated(matrices.gate_up.weight, matrices.gate_up.bias, self.quantize),
            matmul.pack(matrices.down.weight, matrices.down.bias, self.quantize),
        )
        attention_norm = (spec.attention_norm.weight.numpy(), spec.attention_norm.eps)
        mlp_norm = (spec.mlp_norm.weight.numpy(), spec.mlp_norm.eps)
        norms = (attention_norm, mlp_norm, _head_norm_arrays(spec))
        options = _attention_options(spec.attention, spec.heads)

        def run(hidden: Tensor, rotary: Rotary, pages: Pages, batch: AttentionMetadata) -> None:
            rotary_arrays = _rotary_arrays(rotary)
            caches = _cache_arrays(pages)
            batch_arrays = self._batch_arrays(batch)
            run_layer(hidden.numpy(), rotary_arrays, caches, batch_arrays, packed, norms, options, self._threads)

        return run

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        tokens = torch.empty_like(batch.rows)
        sampling.sample(
            logits.contiguous().numpy(),
            batch.rows.numpy(),
            batch.temperature.numpy(),
            batch.top_k.numpy(),
            batch.top_p.numpy(),
            batch.min_p.numpy(),
            batch.keys.numpy(),
            tokens.numpy(),
        )
        return tokens

    def _batch_arrays(self, batch: AttentionMetadata) -> BatchArrays:
        """Return the batch's tensors as arrays, which are made once for all the layers of a forward pass."""
        if batch is not self._last_batch:
            self._last_batch_arrays = (
                batch.slot_mapping.numpy(),
                batch.positions.numpy(),
                batch.query_starts.numpy(),
                batch.slots.numpy(),
                batch.block_table.numpy(),
            )
            self._last_batch = batch
        return self._last_batch_arrays


def _attention_options(spec: AttentionSpec, heads: int) -> AttentionOptions:
    window = spec.window or _NO_WINDOW
    softcap = spec.softcap or _NO_SOFTCAP
    sinks = np.full(heads, -np.inf, np.float32) if spec.sinks is None else spec.sinks.numpy()
    return float(spec.scale), window, softcap, sinks


def _head_norm_arrays(spec: LayerSpec) -> NormArrays:
    """Return the norms of queries and keys as one norm, with a row of weights for each head."""
    if not spec.head_norms:
        return _NO_ROWS, 0.0
    query_norm, key_norm = spec.head_norms
    query_weights = query_norm.weight.expand(spec.heads, -1)
    key_weights = key_norm.weight.expand(spec.kv.heads, -1)
    return torch.cat([query_weights, key_weights]).numpy(), key_norm.eps


def _rotary_arrays(rotary: Rotary | None) -> tuple[Array, Array]:
    if rotary is None:
        return _NO_ROWS, _NO_ROWS
    return rotary.cos.contiguous().numpy(), rotary.sin.contiguous().numpy()


def _cache_arrays(pages: Pages) -> tuple[Array, Array]:
    return pages.keys.numpy(), pages.values.numpy()


def _aligned_zeros(shape: tuple[int, ...]) -> Tensor:
    """Return float32 zeros that start at a cache line, so that no SIMD vector of them straddles two lines."""
    size = math.prod(shape)
    memory = np.zeros(size + LANES, np.float32)
    start = -memory.ctypes.data // memory.itemsize % LANES
    return torch.from_numpy(memory[start : start + size].reshape(shape))
