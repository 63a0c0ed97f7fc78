"""The KV cache's memory, and attention through it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from engine.kernels.inputs import AttentionMetadata, AttentionSpec, KvShape, Pages, Rotary
from engine.kernels.reference import Kernels
from engine.model.loading.support import layer_window

PAGED_ATTENTION = "tokenmill"
_COPIED_AT_ONCE = 64  # blocks, which pass through temporary memory


class KvCache:
    """A layer's pages are made when it first attends, so no model has to declare their shape."""

    def __init__(self, kernels: Kernels, blocks: int) -> None:
        self.kernels, self.blocks = kernels, blocks
        self.layers: dict[int, Pages] = {}
        self._stores: list[Tensor] = []  # [layers, blocks, ...], so that one copy serves many layers

    @property
    def block_bytes(self) -> int:
        return sum(store.nbytes for store in self._stores) // self.blocks

    def pages(self, layer: int, shape: KvShape, like: Tensor) -> Pages:
        if layer not in self.layers:
            self._allocate([layer], shape, like)
        return self.layers[layer]

    def resized(self, blocks: int) -> "KvCache":
        """An empty cache for the same layers."""
        cache = KvCache(self.kernels, blocks)
        for shape in {pages.shape for pages in self.layers.values()}:
            layers = [layer for layer, pages in self.layers.items() if pages.shape == shape]
            cache._allocate(layers, shape, self.layers[layers[0]].keys)
        return cache

    def copy_blocks(self, sources: Tensor, targets: Tensor) -> None:
        for start in range(0, len(sources), _COPIED_AT_ONCE):
            part = slice(start, start + _COPIED_AT_ONCE)
            for store in self._stores:
                store.index_copy_(1, targets[part], store.index_select(1, sources[part]))

    def _allocate(self, layers: list[int], shape: KvShape, like: Tensor) -> None:
        pages = self.kernels.new_pages(len(layers) * self.blocks, shape, like.dtype, like.device)
        keys, values = (memory.unflatten(0, (len(layers), self.blocks)) for memory in (pages.keys, pages.values))
        self._stores += [keys, values]
        self.layers |= {layer: Pages(keys[i], values[i], shape) for i, layer in enumerate(layers)}


@dataclass(slots=True)
class PagedPass:
    """One forward pass. It reaches every attention layer as the model's keyword `paged`."""

    cache: KvCache
    batch: AttentionMetadata
    received: Tensor | None = None
    """The hidden states from the stage before, [T, width]."""
    _layer: int = 0

    def next_pages(self, shape: KvShape, like: Tensor) -> Pages:
        self._layer += 1
        return self.cache.pages(self._layer - 1, shape, like)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, rotary: Rotary | None = None
    ) -> Tensor:
        pages = self.next_pages(KvShape(key.shape[1], key.shape[2], value.shape[2]), key)
        query = self.cache.kernels.store(query, key, value, rotary, pages, self.batch)
        return self.cache.kernels.attend(query, pages, self.batch, spec)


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
