"""The KV cache's memory, and attention through it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from engine.config import BLOCK_TOKENS
from engine.kernels.inputs import AttentionSpec, Batch, KvShape, Pages, Rotary
from engine.kernels.reference import Kernels
from engine.model.support import layer_window

PAGED_ATTENTION = "tokenmill"


@dataclass(slots=True)
class KvCache:
    """A layer's pages are made when it first attends, so no model has to declare their shape."""

    kernels: Kernels
    blocks: int
    layers: dict[int, Pages] = field(default_factory=dict)

    @property
    def block_bytes(self) -> int:
        return sum(pages.keys[0].nbytes + pages.values[0].nbytes for pages in self.layers.values())

    def pages(self, layer: int, key: Tensor, value: Tensor) -> Pages:
        if layer not in self.layers:
            shape = KvShape(key.shape[1], key.shape[2], value.shape[2])
            self.layers[layer] = self.kernels.new_pages(self.blocks, shape, key.dtype, key.device)
        return self.layers[layer]

    def copy_blocks(self, sources: Tensor, targets: Tensor) -> None:
        for pages in self.layers.values():
            pages.keys[targets] = pages.keys[sources]
            pages.values[targets] = pages.values[sources]


@dataclass(slots=True)
class PagedPass:
    """One forward pass. It reaches every attention layer as the model's keyword `paged`."""

    cache: KvCache
    batch: Batch
    _layer: int = 0

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, rotary: Rotary | None = None
    ) -> Tensor:
        pages = self.cache.pages(self._layer, key, value)
        self._layer += 1
        query = self.cache.kernels.store(query, key, value, rotary, pages, self.batch)
        return self.cache.kernels.attend(query, pages, self.batch, spec)


def locate(positions: Tensor, slots: Tensor, lengths: Tensor, block_table: Tensor) -> Batch:
    """Find each packed token's place in the cache."""
    token_slots = slots.repeat_interleave(lengths, output_size=len(positions))
    places = block_table[token_slots, positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS
    query_starts = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return Batch(positions, places, query_starts, slots, block_table)


def _paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    paged: PagedPass,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """transformers gives [1, heads, T, width] and takes [1, T, heads, width]."""
    window = others.get("sliding_window") or layer_window(module.config, module.layer_idx)
    spec = AttentionSpec(scaling or query.shape[-1] ** -0.5, window, softcap, s_aux)
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return paged.attend(query, key, value, spec)[None], None


AttentionInterface.register(PAGED_ATTENTION, _paged_attention)
