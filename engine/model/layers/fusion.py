"""Replaces a loaded model's decoder layers and linear layers with fused ones that call the tuned kernels."""

from typing import Any

import torch
from torch import Tensor, nn

from engine.kernels.inputs import AttentionSpec, LayerMatrices, LayerSpec, Linear, Rotary
from engine.kernels.reference import Kernels, Projection
from engine.model import transformers_internals
from engine.model.layers.kv_cache import PagedPass
from engine.model.loading.model_config import layer_window
from engine.model.loading.offload import HostLinear

_EXPERT_ROUTER_NAMES = ("gate", "router")


def fuse(module: nn.Module, kernels: Kernels) -> None:
    """Replace whole decoder layers where their arithmetic is known, and elsewhere only the linear layers."""
    # The loop holds names and not modules, so that each original is freed before the next one is copied.
    names = [name for name, _ in module.named_children()]
    for name in names:
        child: Any = getattr(module, name)
        if transformers_internals.is_llama_style_layer(child):
            setattr(module, name, FusedLayer(child, kernels))
        elif type(child) in (nn.Linear, HostLinear):
            projection = kernels.projection(child.weight, child.bias, _must_stay_exact(name, kernels))
            setattr(module, name, PackedLinear(projection))
        elif transformers_internals.is_transposed_linear(child):
            projection = kernels.projection(child.weight.T, child.bias)
            setattr(module, name, PackedLinear(projection))
        else:
            fuse(child, kernels)


def _must_stay_exact(name: str, kernels: Kernels) -> bool:
    """Whether the linear layer with this name is never quantised."""
    if name in _EXPERT_ROUTER_NAMES:
        return True  # A small error in a router sends a token to another expert.
    return name == "lm_head" and not kernels.quantizes_head


class PackedLinear(nn.Module):
    """A linear layer whose weight the kernels have packed into their own layout, and perhaps quantised."""

    def __init__(self, projection: Projection) -> None:
        super().__init__()
        self._projection = projection

    def forward(self, x: Tensor) -> Tensor:
        return self._projection(x)


class FusedLayer(nn.Module):
    """A Llama-style decoder layer that runs as one call to the kernels."""

    def __init__(self, layer: nn.Module, kernels: Kernels) -> None:
        super().__init__()
        parts = transformers_internals.llama_layer_parts(layer)
        window = layer_window(parts.config, parts.layer_index)
        spec = LayerSpec(
            heads=parts.config.num_attention_heads,
            kv=parts.kv_shape,
            attention=AttentionSpec(parts.attention_scale, window),
            attention_norm=parts.attention_norm,
            mlp_norm=parts.mlp_norm,
            head_norms=parts.query_and_key_norms,
        )
        matrices = LayerMatrices(
            qkv=_concatenate(parts.query_key_value),
            out=_concatenate([parts.attention_output]),
            gate_up=_concatenate(parts.gate_and_up),
            down=_concatenate([parts.down]),
        )
        self._kv_shape = parts.kv_shape
        self._run = kernels.layer(spec, matrices)
        transformers_internals.copy_attention_type(layer, self)

    def forward(
        self, hidden_states: Tensor, *, position_embeddings: tuple[Tensor, Tensor], paged: PagedPass, **_: Any
    ) -> Tensor:
        """Add the layer's output to `hidden_states`, which is [1, tokens, width], in place."""
        cos, sin = position_embeddings
        pages = paged.next_pages(self._kv_shape, hidden_states)
        self._run(hidden_states[0], Rotary(cos[0], sin[0]), pages, paged.batch)
        return hidden_states


def _concatenate(linears: list[nn.Linear]) -> Linear:
    """Join linear layers that read the same input into one, whose output is theirs side by side."""
    weight = torch.cat([linear.weight for linear in linears])
    if linears[0].bias is None:
        return Linear(weight, None)
    return Linear(weight, torch.cat([linear.bias for linear in linears]))
