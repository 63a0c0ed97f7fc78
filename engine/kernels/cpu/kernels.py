"""The `Kernels` interface on the CPU. It takes tensors, and runs compiled functions over their memory."""

from dataclasses import replace

import numba
import numpy as np
import torch
from torch import Tensor

from engine.kernels.cpu import attention, cache_write, sampling
from engine.kernels.cpu.bfloat16 import as_array
from engine.kernels.cpu.jit import Array
from engine.kernels.cpu.layer import AttentionOptions, BatchArrays, run_layer
from engine.kernels.cpu.linear import CpuLinearMethod, choose_format, multiplies_bfloat16
from engine.kernels.cpu.norm import NormArrays
from engine.kernels.cpu.pages import new_bfloat16_pages, new_float32_pages
from engine.kernels.cpu.processor import enable_amx
from engine.kernels.inputs import AttentionMetadata, AttentionSpec, KvShape, LayerSpec, Pages, Rotary, SamplingBatch
from engine.kernels.linear import LayerLinears, Linear, LinearParameters
from engine.kernels.reference import Kernels, Layer

# Compiled functions take one type for each argument, so these values stand in for None.
_NO_ROWS = np.empty((0, 0), np.float32)
_NO_WINDOW = 2**31
_NO_SOFTCAP = 0.0


class CpuKernels(Kernels):
    """Kernels compiled by numba, for a model in float32 or bfloat16. `quantize` is None, "int8" or "w8a8".

    The dtype is that of the KV cache and of the operands of matrix products. Everything else is computed in float32.
    """

    name = "cpu"
    quantizes_head = True

    def __init__(
        self, threads: int, dtype: torch.dtype = torch.float32, quantize: str | None = None, allow_amx: bool = True
    ) -> None:
        self.quantize = quantize is not None
        self._dtype = dtype
        self._uses_amx = allow_amx and enable_amx()
        self._threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        self._method = CpuLinearMethod(choose_format(dtype, quantize, self._uses_amx), self._threads)
        self._exact_method = CpuLinearMethod(choose_format(dtype, None, self._uses_amx), self._threads)
        if dtype == torch.float32 and not quantize and multiplies_bfloat16(self._uses_amx):
            self.faster_dtype = "bfloat16"
        self._last_batch: AttentionMetadata | None = None
        self._last_batch_arrays: BatchArrays
        numba.set_num_threads(self._threads)
        torch.set_num_threads(threads)  # When numba starts, it resets the thread count that the two share.

    def new_pages(self, blocks: int, shape: KvShape, dtype: torch.dtype, device: torch.device) -> Pages:
        if self._dtype == torch.bfloat16:
            return new_bfloat16_pages(blocks, shape, for_amx=self._uses_amx)
        return new_float32_pages(blocks, shape)

    def store(
        self, query: Tensor, key: Tensor, value: Tensor, rotary: Rotary | None, pages: Pages, batch: AttentionMetadata
    ) -> Tensor:
        queries = _float32_array(query)
        cos = _float32_array(rotary.cos) if rotary else _NO_ROWS
        sin = _float32_array(rotary.sin) if rotary else _NO_ROWS
        slot_mapping, *_ = self._batch_arrays(batch)
        key_cache, value_cache = _cache_arrays(pages)
        cache_write.rotate_and_store(
            queries, _float32_array(key), _float32_array(value), cos, sin, slot_mapping, key_cache, value_cache
        )
        return torch.from_numpy(queries).to(query.dtype)

    def attend(self, query: Tensor, pages: Pages, batch: AttentionMetadata, spec: AttentionSpec) -> Tensor:
        tokens, heads, _ = query.shape
        key_cache, value_cache = _cache_arrays(pages)
        _, positions, query_starts, slots, block_table = self._batch_arrays(batch)
        scale, window, softcap, sinks = _attention_options(spec, heads)
        out = np.empty((tokens, heads, pages.shape.value_width), np.float32)
        attention.attend(
            _float32_array(query),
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
        return torch.from_numpy(out).to(query.dtype)

    def linear_method(self, parameters: LinearParameters, exact: bool) -> CpuLinearMethod:
        return self._exact_method if exact else self._method

    def gated_linear(self, parameters: LinearParameters) -> Linear:
        return Linear(parameters, replace(self._method, gated=True))

    def layer(self, spec: LayerSpec, linears: LayerLinears) -> Layer:
        packed = (linears.qkv.packed, linears.out.packed, linears.gate_up.packed, linears.down.packed)
        attention_norm = (_float32_array(spec.attention_norm.weight), spec.attention_norm.eps)
        mlp_norm = (_float32_array(spec.mlp_norm.weight), spec.mlp_norm.eps)
        norms = (attention_norm, mlp_norm, _head_norm_arrays(spec))
        options = _attention_options(spec.attention, spec.heads)

        def run(hidden: Tensor, rotary: Rotary, pages: Pages, batch: AttentionMetadata) -> None:
            rotary_arrays = (as_array(rotary.cos.contiguous()), as_array(rotary.sin.contiguous()))
            caches = _cache_arrays(pages)
            batch_arrays = self._batch_arrays(batch)
            run_layer(as_array(hidden), rotary_arrays, caches, batch_arrays, packed, norms, options, self._threads)

        return run

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        tokens = torch.empty_like(batch.rows)
        sampling.sample(
            _float32_array(logits),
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
    sinks = np.full(heads, -np.inf, np.float32) if spec.sinks is None else _float32_array(spec.sinks)
    return np.float32(spec.scale), window, np.float32(softcap), sinks


def _head_norm_arrays(spec: LayerSpec) -> NormArrays:
    """Return the norms of queries and keys as one norm, with a row of weights for each head."""
    if not spec.head_norms:
        return _NO_ROWS, 0.0
    query_norm, key_norm = spec.head_norms
    query_weights = query_norm.weight.expand(spec.heads, -1)
    key_weights = key_norm.weight.expand(spec.kv.heads, -1)
    return _float32_array(torch.cat([query_weights, key_weights])), key_norm.eps


def _float32_array(tensor: Tensor) -> Array:
    """Return a contiguous array, which shares the tensor's memory if it can."""
    return tensor.float().contiguous().numpy()


def _cache_arrays(pages: Pages) -> tuple[Array, Array]:
    return pages.keys.numpy(), pages.values.numpy()
