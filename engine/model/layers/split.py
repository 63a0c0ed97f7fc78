"""One stage of a model: transformers' own class, with stand-ins for the parts that other stages hold.

Alone, a stage is a whole model, with a made-up embedding and its hidden states for logits. So it is loaded, checked
and recorded like any other. In a pipeline, the last stand-in before its layers gives it the states that it received.
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from engine.model.layers.kv_cache import PagedPass

SPLITTABLE = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "granite", "olmo2"),
    *("mixtral", "qwen2_moe", "qwen3_moe", "gpt_oss", "deepseek_v3"),
)
"""Their layers pass on nothing but the hidden states, which no config tells. A test splits each."""


@dataclass(frozen=True, slots=True)
class Stage:
    layers: range
    is_last: bool

    def narrowed(self, kind: Any) -> Any:
        """A class for `from_pretrained`, which reads only the weights that a model has a place for."""
        stage = self

        def construct(self: Any, config: Any) -> None:
            config.tie_word_embeddings = is_tied(config) and stage.is_last
            kind.__init__(self, config)
            stage.cut(self, keep_embedding=config.tie_word_embeddings)
            self._keys_to_ignore_on_load_unexpected = {".*"}

        # transformers looks a model's abilities up by its class's name and module.
        return type(kind.__name__, (kind,), {"__init__": construct, "__module__": kind.__module__})

    def cut(self, model: Any, keep_embedding: bool = False) -> None:
        body = model.base_model
        for index, layer in enumerate(body.layers):
            if index not in self.layers:
                body.layers[index] = _Elsewhere(layer, gives_received=index == self.layers.start - 1)
        if self.layers.start and not keep_embedding:
            body.embed_tokens = _MadeUpEmbedding(model.config.hidden_size, model.dtype)
        if not self.is_last:
            body.norm, model.lm_head = nn.Identity(), nn.Identity()


def is_tied(config: Any) -> bool:
    return bool(getattr(config, "tie_word_embeddings", False))


def divide(outline: Any, stages: int) -> list[Stage]:
    """Runs of layers with about equal weights, the embedding and the head counted."""
    sizes = [count_weights(layer) for layer in outline.base_model.layers]
    sizes[0] += count_weights(outline.get_input_embeddings())
    sizes[-1] += count_weights(outline.get_output_embeddings())
    sums, edges = [0, *accumulate(sizes)], [0]
    for left in range(stages, 1, -1):
        share = sums[edges[-1]] + (sums[-1] - sums[edges[-1]]) / left
        edges.append(min((abs(sums[edge] - share), edge) for edge in range(edges[-1] + 1, len(sums) - left + 1))[1])
    return [Stage(range(start, end), end == len(sizes)) for start, end in pairwise([*edges, len(sizes)])]


def count_weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


class _Elsewhere(nn.Module):
    def __init__(self, layer: nn.Module, gives_received: bool) -> None:
        super().__init__()
        self._gives_received = gives_received
        self.attention_type = getattr(layer, "attention_type", None)  # Some models choose a mask by it.

    def forward(self, hidden_states: Tensor, *_: Any, paged: PagedPass | None = None, **__: Any) -> Tensor:
        return paged.received[None] if self._gives_received and paged and paged.received is not None else hidden_states


class _MadeUpEmbedding(nn.Module):
    def __init__(self, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self._width, self._dtype = width, dtype

    def forward(self, token_ids: Tensor) -> Tensor:
        columns = torch.arange(1, self._width + 1, device=token_ids.device)
        return torch.sin((token_ids[..., None] % 997 + 1) * columns).to(self._dtype)
