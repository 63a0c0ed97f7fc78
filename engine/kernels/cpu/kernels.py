"""The kernel interface on the CPU: tensors in, compiled functions over their memory."""

import numba
import numpy as np
import torch
from torch import Tensor

from engine.config import BLOCK_TOKENS
from engine.kernels.cpu import attention, matmul, sampling
from engine.kernels.cpu.lanes import LANES, Array
from engine.kernels.cpu.layer import run_layer
from engine.kernels.cpu.tiles import WIDE
from engine.kernels.inputs import (
    AttentionMetadata,
    AttentionSpec,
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
    quantizes_head = True

    def __init__(self, threads: int, quantize: bool = False) -> None:
        self._threads, self.quantize = min(threads, numba.config.NUMBA_NUM_THREADS), quantize
        self._batch: tuple[AttentionMetadata, tuple[Array, ...]] | None = None
        numba.set_num_threads(self._threads)
        torch.set_num_threads(threads)  # numba's start resets the count that they share.

    def new_pages(self, blocks: int, shape: KvShape, dtype: torch.dtype, device: torch.device) -> Pages:
        # numpy's zeros take memory only once they are written to. The kernels compute on the unused
        # part of a block too, and garbage there could be denormal, which is slow.
        keys = _zeros(blocks, shape.heads, shape.key_width, BLOCK_TOKENS)
        values = _zeros(blocks, shape.heads, BLOCK_TOKENS, -(-shape.value_width // WIDE) * WIDE)
        return Pages(keys, values, shape)

    def store(
        self, query: Tensor, key: Tensor, value: Tensor, rotary: Rotary | None, pages: Pages, batch: AttentionMetadata
    ) -> Tensor:
        places, *_ = self._arrays(batch)
        query, key, value = (heads if heads.stride(2) == 1 else heads.contiguous() for heads in (query, key, value))
        attention.rotate_and_store(query.numpy(), key.numpy(), value.numpy(), *_angles(rotary), places, *_memory(pages))
        return query

    def attend(self, query: Tensor, pages: Pages, batch: AttentionMetadata, spec: AttentionSpec) -> Tensor:
        out = np.empty((*query.shape[:2], pages.shape.value_width), np.float32)
        _, *where = self._arrays(batch)
        attention.attend(
            query.contiguous().numpy(), *_memory(pages), *where, *_options(spec, query.shape[1]), out, self._threads
        )
        return torch.from_numpy(out)

    def projection(self, weight: Tensor, bias: Tensor | None, exact: bool = False) -> Projection:
        packed, (outputs, inputs) = matmul.pack(weight, bias, self.quantize and not exact), weight.shape

        def project(x: Tensor) -> Tensor:
            out = matmul.project(x.contiguous().numpy().reshape(-1, inputs), packed, False, self._threads)
            return torch.from_numpy(out).view(*x.shape[:-1], outputs)

        return project

    def layer(self, spec: LayerSpec, matrices: LayerMatrices) -> Layer:
        packers = matmul.pack, matmul.pack, matmul.pack_gated, matmul.pack
        packed = tuple(pack(*linear, self.quantize) for pack, linear in zip(packers, matrices, strict=True))
        of_heads = Norm(torch.empty(0, 0), 0.0)
        if spec.head_norms:
            query, key = spec.head_norms
            of_heads = Norm(
                torch.cat([query.weight.expand(spec.heads, -1), key.weight.expand(spec.kv.heads, -1)]), key.eps
            )
        norms = tuple((weight.numpy(), eps) for weight, eps in (spec.attention_norm, spec.mlp_norm, of_heads))
        fixed = (packed, norms, _options(spec.attention, spec.heads), self._threads)
        return lambda hidden, rotary, pages, batch: run_layer(
            hidden.numpy(), _angles(rotary), _memory(pages), self._arrays(batch), *fixed
        )

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        out = torch.empty_like(batch.rows)
        options = (batch.temperature, batch.top_k, batch.top_p, batch.min_p)
        inputs = (logits.contiguous(), batch.rows, *options, batch.keys, out)
        sampling.sample(*(tensor.numpy() for tensor in inputs))
        return out

    def _arrays(self, batch: AttentionMetadata) -> tuple[Array, ...]:
        """Made once for all the layers of a pass."""
        if not self._batch or self._batch[0] is not batch:
            tensors = (batch.slot_mapping, batch.positions, batch.query_starts, batch.slots, batch.block_table)
            self._batch = batch, tuple(tensor.numpy() for tensor in tensors)
        return self._batch[1]


def _options(spec: AttentionSpec, heads: int) -> tuple[float, int, float, Array]:
    sinks = np.full(heads, -np.inf, np.float32) if spec.sinks is None else spec.sinks.numpy()
    return float(spec.scale), spec.window or 2**31, spec.softcap or 0.0, sinks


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
