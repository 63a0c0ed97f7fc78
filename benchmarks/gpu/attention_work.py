"""Attention by itself, over a filled cache, for timing."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu.machine import Machine
from engine.config import BLOCK_TOKENS
from engine.kernels.gpu.kernels import TritonKernels
from engine.kernels.inputs import AttentionSpec, KvShape
from engine.model.paged.inputs import InputBuffer, Tokens


@dataclass(frozen=True, slots=True)
class AttentionCase:
    """Sequences that are all alike: each has a whole prompt, or one query. Lengths are whole blocks."""

    sequences: int
    keys: int
    is_prompt: bool = False
    shared_keys: int = 0

    def __str__(self) -> str:
        shared = f", {self.shared_keys} shared" if self.shared_keys else ""
        return f"{'prefill' if self.is_prompt else 'decode'} {self.sequences} x {self.keys} keys{shared}"


def attention_cases(smoke: bool) -> dict[str, AttentionCase]:
    if smoke:
        return {"prefill": AttentionCase(1, 48, is_prompt=True), "decode": AttentionCase(2, 48)}
    return {
        "prefill": AttentionCase(8, 1024, is_prompt=True),
        "long prefill": AttentionCase(1, 8192, is_prompt=True),
        "decode": AttentionCase(256, 1024),
        "thin decode": AttentionCase(4, 8192),
        "shared prefix": AttentionCase(1024, 832, shared_keys=768),
    }


class AttentionWork:
    def __init__(self, machine: Machine, case: AttentionCase, head_size: int) -> None:
        heads, kv_heads = (2, 1) if machine.smoke else (32, 8)
        device = torch.device(machine.device)
        queries = case.keys if case.is_prompt else 1
        tokens = case.sequences * queries
        own_keys = case.keys - case.shared_keys

        shared_blocks = case.shared_keys // BLOCK_TOKENS
        blocks = np.random.default_rng(0).permutation(shared_blocks + case.sequences * own_keys // BLOCK_TOKENS)
        shared = np.tile(blocks[:shared_blocks], (case.sequences, 1))
        table = np.hstack([shared, blocks[shared_blocks:].reshape(case.sequences, -1)])
        buffer = InputBuffer(case.sequences, table.shape[1], tokens, True, device)
        buffer.set_block_tables(list(enumerate(table.tolist())))
        positions = np.tile(np.arange(case.keys - queries, case.keys), case.sequences)
        buffer.fill(Tokens(positions, np.repeat(np.arange(case.sequences), queries), positions), tokens)
        self._batch = buffer.views(tokens).batch

        shape = KvShape(kv_heads, head_size, head_size)
        self._pages = machine.kernels().new_pages(len(blocks), shape, machine.dtype, device)
        self._pages.keys.normal_()
        self._pages.values.normal_()
        self._query = torch.randn(tokens, heads, head_size, dtype=machine.dtype, device=device)
        self._spec = AttentionSpec(head_size**-0.5)
        self._case = case

        pairs = case.keys * (case.keys + 1) // 2 if case.is_prompt else case.keys
        self.flops = 4 * case.sequences * pairs * heads * head_size
        self.moved_bytes = 2 * (self._pages.keys.nbytes + self._query.nbytes)

    def run(self, kernels: TritonKernels) -> Tensor:
        return kernels.attend(self._query, self._pages, self._batch, self._spec)

    def unpaged(self) -> tuple[Tensor, Tensor, Tensor]:
        """Copies of the queries, keys and values as torch takes them: [sequences, heads, tokens, head size]."""
        table = self._batch.block_table
        query = self._query.unflatten(0, (self._case.sequences, -1)).transpose(1, 2)
        keys = self._pages.keys[table].transpose(1, 2).flatten(2, 3)
        values = self._pages.values[table].transpose(1, 2).flatten(2, 3)
        return query, keys, values

    def run_sdpa(self, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """torch's own attention over `unpaged`. It gives [sequences, tokens, heads, head size]."""
        is_causal = self._case.is_prompt
        out = functional.scaled_dot_product_attention(query, keys, values, is_causal=is_causal, enable_gqa=True)
        return out.transpose(1, 2)
