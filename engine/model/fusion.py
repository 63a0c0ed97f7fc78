"""Faster modules, swapped into a loaded model."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from engine.kernels.inputs import AttentionSpec, Rotary
from engine.kernels.reference import Kernels, Projection
from engine.model.cache import PagedPass
from engine.model.support import layer_window

_LLAMA_LAYERS = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}


def fuse(module: nn.Module, kernels: Kernels) -> None:
    """Replace whole layers where their arithmetic is known, and elsewhere only the projections."""
    # By name, so that each original is freed before the next is copied.
    for name in [name for name, _ in module.named_children()]:
        child: Any = getattr(module, name)
        if type(child).__name__ in _LLAMA_LAYERS and child.mlp.config.hidden_act == "silu":
            setattr(module, name, FusedLayer(child, kernels))
        elif type(child) is nn.Linear:
            setattr(module, name, PackedLinear(kernels.projection(child.weight, child.bias)))
        elif type(child) is Conv1D:
            setattr(module, name, PackedLinear(kernels.projection(child.weight.T, child.bias)))
        else:
            fuse(child, kernels)


class PackedLinear(nn.Module):
    def __init__(self, project: Projection) -> None:
        super().__init__()
        self._project = project

    def forward(self, x: Tensor) -> Tensor:
        return self._project(x)


class FusedLayer(nn.Module):
    """A Llama-style layer in four matrix products and five passes over memory."""

    def __init__(self, layer: Any, kernels: Kernels) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self._kernels = kernels
        self._qkv = _merge(kernels, attention.q_proj, attention.k_proj, attention.v_proj)
        self._out = _merge(kernels, attention.o_proj)
        self._gate_up = _merge(kernels, mlp.gate_proj, mlp.up_proj)
        self._down = _merge(kernels, mlp.down_proj)
        self._attention_norm = _norm(layer.input_layernorm)
        self._mlp_norm = _norm(layer.post_attention_layernorm)
        self._head_norms = (_norm(attention.q_norm), _norm(attention.k_norm)) if hasattr(attention, "q_norm") else None
        config = attention.config
        self._heads = (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
        self._spec = AttentionSpec(attention.scaling, layer_window(config, attention.layer_idx))
        self.attention_type = getattr(layer, "attention_type", None)  # Some models choose a mask by it.

    def forward(
        self, hidden_states: Tensor, *, position_embeddings: tuple[Tensor, Tensor], paged: PagedPass, **_: Any
    ) -> Tensor:
        """Adds to `hidden_states`, [1, T, width], in place."""
        kernels, hidden = self._kernels, hidden_states[0]
        heads = self._qkv(kernels.rms_norm(hidden, *self._attention_norm)).view(len(hidden), sum(self._heads), -1)
        query, key, value = heads.split_with_sizes(self._heads, dim=1)
        if self._head_norms:
            query, key = (
                kernels.rms_norm(x.flatten(0, 1).contiguous(), *norm).view(x.shape)
                for x, norm in zip((query, key), self._head_norms, strict=True)
            )
        cos, sin = position_embeddings
        attended = self._out(paged.attend(query, key, value, self._spec, Rotary(cos[0], sin[0])).flatten(1))
        normed = kernels.rms_norm(hidden, *self._mlp_norm, add=attended)
        hidden += self._down(kernels.gated_silu(self._gate_up(normed)))
        return hidden_states


def _merge(kernels: Kernels, *linears: nn.Linear) -> Projection:
    bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
    return kernels.projection(torch.cat([linear.weight for linear in linears]), bias)


def _norm(module: Any) -> tuple[Tensor, float]:
    return module.weight.data, module.variance_epsilon
