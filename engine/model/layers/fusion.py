"""Faster modules, swapped into a loaded model."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from engine.kernels.inputs import AttentionSpec, KvShape, LayerMatrices, LayerSpec, Linear, Norm, Rotary
from engine.kernels.reference import Kernels, Projection
from engine.model.layers.kv_cache import PagedPass
from engine.model.loading.offload import HostLinear
from engine.model.loading.support import layer_window

_LLAMA_LAYERS = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}
_ROUTERS = ("gate", "router")  # A small error there sends a token to another expert.


def fuse(module: nn.Module, kernels: Kernels) -> None:
    """Replace whole layers where their arithmetic is known, and elsewhere only the projections."""
    # By name, so that each original is freed before the next is copied.
    for name in [name for name, _ in module.named_children()]:
        child: Any = getattr(module, name)
        if type(child).__name__ in _LLAMA_LAYERS and child.mlp.config.hidden_act == "silu":
            setattr(module, name, FusedLayer(child, kernels))
        elif type(child) in (nn.Linear, HostLinear):
            exact = name in _ROUTERS or (name == "lm_head" and not kernels.quantizes_head)
            setattr(module, name, PackedLinear(kernels.projection(child.weight, child.bias, exact)))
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
    """A Llama-style layer as one call of the kernels."""

    def __init__(self, layer: Any, kernels: Kernels) -> None:
        super().__init__()
        attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
        self._kv = KvShape(config.num_key_value_heads, attention.head_dim, attention.head_dim)
        spec = LayerSpec(
            config.num_attention_heads,
            self._kv,
            AttentionSpec(attention.scaling, layer_window(config, attention.layer_idx)),
            _norm(layer.input_layernorm),
            _norm(layer.post_attention_layernorm),
            (_norm(attention.q_norm), _norm(attention.k_norm)) if hasattr(attention, "q_norm") else None,
        )
        qkv, gate_up = _merge(attention.q_proj, attention.k_proj, attention.v_proj), _merge(mlp.gate_proj, mlp.up_proj)
        self._run = kernels.layer(spec, LayerMatrices(qkv, _merge(attention.o_proj), gate_up, _merge(mlp.down_proj)))
        self.attention_type = getattr(layer, "attention_type", None)  # Some models choose a mask by it.

    def forward(
        self, hidden_states: Tensor, *, position_embeddings: tuple[Tensor, Tensor], paged: PagedPass, **_: Any
    ) -> Tensor:
        """Adds to `hidden_states`, [1, T, width], in place."""
        (cos, sin), pages = position_embeddings, paged.next_pages(self._kv, hidden_states)
        self._run(hidden_states[0], Rotary(cos[0], sin[0]), pages, paged.batch)
        return hidden_states


def _merge(*linears: nn.Linear) -> Linear:
    bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
    return Linear(torch.cat([linear.weight for linear in linears]), bias)


def _norm(module: Any) -> Norm:
    return Norm(module.weight.data, module.variance_epsilon)
