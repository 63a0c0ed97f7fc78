"""The kernel interface on the CPU: tensors in, compiled functions over their memory."""

import numba
import numpy as np
import torch
from torch import Tensor

from engine.config import BLOCK_TOKENS
from engine.kernels.cpu import attention, rows, sampling
from engine.kernels.cpu.lanes import LANES, Array
from engine.kernels.cpu.matmul import Product
from engine.kernels.cpu.tiles import WIDE
from engine.kernels.inputs import (
    AttentionSpec,
    Batch,
    KvShape,
    LayerMatrices,
    LayerSpec,
    Norm,
    Pages,
    Rotary,
    SamplingBatch,
)
from engine.kernels.reference import Kernels, Layer, Projection

_ABSENT = np.empty((0, 0), np.float32)


class CpuKernels(Kernels):
    name = "cpu"

    def __init__(self, threads: int, quantize: bool = False) -> None:
        self._threads, self._quantize = min(threads, numba.config.NUMBA_NUM_THREADS), quantize
        self._batch: tuple[Batch, tuple[Array, ...]] | None = None
        numba.set_num_threads(self._threads)
        torch.set_num_threads(threads)  # numba's start resets the count that they share.

    def new_pages(self, blocks: int, shape: KvShape, dtype: torch.dtype, device: torch.device) -> Pages:
        # numpy's zeros take memory only once they are written to. The kernels compute on the unused
        # part of a block too, and garbage there could be denormal, which is slow.
        keys = _zeros(blocks, shape.heads, shape.key_width, BLOCK_TOKENS)
        values = _zeros(blocks, shape.heads, BLOCK_TOKENS, -(-shape.value_width // WIDE) * WIDE)
        return Pages(keys, values, shape)

    def store(
        self, query: Tensor, key: Tensor, value: Tensor, rotary: Rotary | None, pages: Pages, batch: Batch
    ) -> Tensor:
        places, *_ = self._arrays(batch)
        attention.rotate_and_store(query.numpy(), key.numpy(), value.numpy(), *_angles(rotary), places, *_memory(pages))
        return query

    def attend(self, query: Tensor, pages: Pages, batch: Batch, spec: AttentionSpec) -> Tensor:
        out = np.zeros((*query.shape[:2], pages.shape.value_width), np.float32)
        _, *where = self._arrays(batch)
        attention.attend(
            query.contiguous().numpy(), *_memory(pages), *where, *_options(spec, query.shape[1]), out, self._threads
        )
        return torch.from_numpy(out)

    def projection(self, weight: Tensor, bias: Tensor | None) -> Projection:
        product, (outputs, inputs) = Product(weight, bias, self._threads, self._quantize), weight.shape
        return lambda x: torch.from_numpy(product(x.contiguous().numpy().reshape(-1, inputs))).view(
            *x.shape[:-1], outputs
        )

    def layer(self, spec: LayerSpec, matrices: LayerMatrices) -> Layer:
        """All in numpy. The weights push torch's own code out of the caches, and its calls then cost a tenth of a step."""
        qkv, out, gate_up, down = (Product(*linear, self._threads, self._quantize) for linear in matrices)
        options, keys_end = _options(spec.attention, spec.heads), spec.heads + spec.kv.heads
        attention_norm, mlp_norm, *head_norms = map(
            _Norm, (spec.attention_norm, spec.mlp_norm, *(spec.head_norms or ()))
        )

        def run(states: Tensor, rotary: Rotary, pages: Pages, batch: Batch) -> None:
            hidden, memory, (places, *where) = states.numpy(), _memory(pages), self._arrays(batch)
            heads = qkv(attention_norm(hidden)).reshape(len(hidden), -1, spec.kv.key_width)
            query, key, value = heads[:, : spec.heads], heads[:, spec.heads : keys_end], heads[:, keys_end:]
            for part, norm in zip((query, key), head_norms, strict=False):
                part[:] = norm(np.ascontiguousarray(part).reshape(-1, part.shape[2])).reshape(part.shape)
            attention.rotate_and_store(query, key, value, *_angles(rotary), places, *memory)
            mixed = np.zeros(query.shape, np.float32)
            attention.attend(heads, *memory, *where, *options, mixed, self._threads)
            gates = gate_up(mlp_norm(hidden, add=out(mixed.reshape(len(hidden), -1))))
            gated = np.empty((len(gates), gates.shape[1] // 2), np.float32)
            rows.gated_silu(gates, gated)
            hidden += down(gated)

        return run

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        out = torch.empty_like(batch.rows)
        options = (batch.temperature, batch.top_k, batch.top_p, batch.min_p)
        inputs = (logits.contiguous(), batch.rows, *options, batch.keys, out)
        sampling.sample(*(tensor.numpy() for tensor in inputs))
        return out

    def _arrays(self, batch: Batch) -> tuple[Array, ...]:
        """Made once for all the layers of a pass."""
        if not self._batch or self._batch[0] is not batch:
            tensors = (batch.cache_places, batch.positions, batch.query_starts, batch.slots, batch.block_table)
            self._batch = batch, tuple(tensor.numpy() for tensor in tensors)
        return self._batch[1]


class _Norm:
    def __init__(self, norm: Norm) -> None:
        self._weight, self._eps = norm.weight.numpy(), norm.eps

    def __call__(self, x: Array, add: Array = _ABSENT) -> Array:
        out = np.empty_like(x)
        rows.rms_norm(x, add, self._weight, self._eps, out)
        return out


def _options(spec: AttentionSpec, heads: int) -> tuple[float, int, float, Array]:
    sinks = np.full(heads, -np.inf, np.float32) if spec.sinks is None else spec.sinks.numpy()
    return spec.scale, spec.window or 2**31, spec.softcap or 0.0, sinks


def _angles(rotary: Rotary | None) -> tuple[Array, Array]:
    return (rotary.cos.contiguous().numpy(), rotary.sin.contiguous().numpy()) if rotary else (_ABSENT, _ABSENT)


def _memory(pages: Pages) -> tuple[Array, Array]:
    return pages.keys.numpy(), pages.values.numpy()


def _zeros(*shape: int) -> Tensor:
    """Their vectors do not straddle cache lines."""
    size = int(np.prod(shape))
    memory = np.zeros(size + LANES, np.float32)
    skip = -memory.ctypes.data // memory.itemsize % LANES
    return torch.from_numpy(memory[skip : skip + size].reshape(shape))
