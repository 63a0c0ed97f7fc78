"""The kernel interface on the CPU: tensors in, compiled functions over their memory."""

import numba
import numpy as np
import torch
from torch import Tensor

from engine.config import BLOCK_TOKENS
from engine.kernels.cpu import attention, matmul, rows, sampling
from engine.kernels.cpu.lanes import LANES
from engine.kernels.inputs import AttentionSpec, Batch, KvShape, Pages, Rotary, SamplingBatch
from engine.kernels.reference import Kernels, Projection

_ABSENT = np.empty((0, 0), np.float32)


class CpuKernels(Kernels):
    name = "cpu"

    def __init__(self, threads: int) -> None:
        self._threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self._threads)
        torch.set_num_threads(threads)  # numba's start resets the count that they share.

    def new_pages(self, blocks: int, shape: KvShape, dtype: torch.dtype, device: torch.device) -> Pages:
        # numpy's zeros take memory only once they are written to. The kernels compute on the unused
        # part of a block too, and garbage there could be denormal, which is slow.
        keys = _aligned_zeros(blocks, shape.heads, shape.key_width, BLOCK_TOKENS)
        values = _aligned_zeros(blocks, shape.heads, BLOCK_TOKENS, -(-shape.value_width // LANES) * LANES)
        return Pages(keys, values, shape)

    def store(
        self, query: Tensor, key: Tensor, value: Tensor, rotary: Rotary | None, pages: Pages, batch: Batch
    ) -> Tensor:
        attention.rotate_and_store(
            query.numpy(),
            key.numpy(),
            value.numpy(),
            rotary.cos.contiguous().numpy() if rotary else _ABSENT,
            rotary.sin.contiguous().numpy() if rotary else _ABSENT,
            batch.cache_places.numpy(),
            pages.keys.numpy(),
            pages.values.numpy(),
        )
        return query

    def attend(self, query: Tensor, pages: Pages, batch: Batch, spec: AttentionSpec) -> Tensor:
        tokens, heads, _ = query.shape
        out = torch.zeros(tokens, heads, pages.shape.value_width)
        attention.attend(
            query.numpy(),
            pages.keys.numpy(),
            pages.values.numpy(),
            batch.positions.numpy(),
            batch.query_starts.numpy(),
            batch.slots.numpy(),
            batch.block_table.numpy(),
            spec.scale,
            spec.window or 2**31,
            spec.softcap or 0.0,
            np.full(heads, -np.inf, np.float32) if spec.sinks is None else spec.sinks.numpy(),
            out.numpy(),
            self._threads,
        )
        return out

    def projection(self, weight: Tensor, bias: Tensor | None) -> Projection:
        panels, offsets = matmul.pack(weight, bias)
        outputs, inputs = weight.shape

        def project(x: Tensor) -> Tensor:
            out = torch.empty(*x.shape[:-1], len(offsets))
            flat_in, flat_out = x.contiguous().numpy().reshape(-1, inputs), out.numpy().reshape(-1, len(offsets))
            matmul.multiply(flat_in, panels, offsets, flat_out, self._threads)
            return out if outputs == len(offsets) else out[..., :outputs].contiguous()

        return project

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        out = torch.empty(x.shape)
        rows.rms_norm(x.numpy(), _ABSENT if add is None else add.numpy(), weight.numpy(), eps, out.numpy())
        return out

    def gated_silu(self, gate_and_up: Tensor) -> Tensor:
        out = torch.empty(len(gate_and_up), gate_and_up.shape[1] // 2)
        rows.gated_silu(gate_and_up.numpy(), out.numpy())
        return out

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        out = torch.empty_like(batch.rows)
        options = (batch.temperature, batch.top_k, batch.top_p, batch.min_p)
        inputs = (logits.contiguous(), batch.rows, *options, batch.keys, out)
        sampling.sample(*(tensor.numpy() for tensor in inputs))
        return out


def _aligned_zeros(*shape: int) -> Tensor:
    """Zeros whose vectors do not straddle cache lines."""
    size = int(np.prod(shape))
    memory = np.zeros(size + LANES, np.float32)
    skip = -memory.ctypes.data // memory.itemsize % LANES
    return torch.from_numpy(memory[skip : skip + size].reshape(shape))
