"""A transformers model in two parts: the body, which sees every token, and the head, which sees few."""

from typing import Any

import torch
from torch import Tensor

from engine.model.layers.kv_cache import PagedPass


class Network:
    def __init__(self, model: Any) -> None:
        self._body, self._head = model.base_model, model.get_output_embeddings()
        config = model.config.get_text_config()
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self._softcap = getattr(config, "final_logit_softcapping", None)

    def hidden_states(self, token_ids: Tensor, paged: PagedPass) -> Tensor:
        positions = paged.batch.positions.long()[None]
        output = self._body(input_ids=token_ids.long()[None], position_ids=positions, use_cache=False, paged=paged)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._head(hidden)
        if self._scale != 1:
            logits = logits * self._scale
        return torch.tanh(logits / self._softcap) * self._softcap if self._softcap else logits
