"""Random models whose attention is sharp, and what transformers computes with them."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.synthetic import save_shape

_SHARPNESS = 3  # the standard deviation of attention's scores
_TOKENS_AT_ONCE = 1024


def save_sharp_model(folder: Path, config: dict[str, Any], dtype: torch.dtype) -> str:
    """With the usual random weights every key gets the same attention, which hides most faults of a kernel."""
    torch.manual_seed(0)
    save_shape(folder, config | {"initializer_range": config["hidden_size"] ** -0.5})
    model: Any = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    for layer in model.base_model.layers:
        if hasattr(layer.self_attn, "q_norm"):
            layer.self_attn.q_norm.weight.data += _SHARPNESS - 1
        else:
            layer.self_attn.q_proj.weight.data *= _SHARPNESS
    for weight in model.parameters():
        if weight.ndim == 1:  # Norms begin with equal weights, which would hide a mistake too.
            weight.data += 0.1 * torch.randn_like(weight)
    model.to(dtype).save_pretrained(folder)
    return str(folder)


class Oracle:
    """transformers, in float32 and at the engine's precision. The second shows how much error rounding explains."""

    def __init__(self, folder: str, dtype: torch.dtype, device: str, fp8: bool) -> None:
        def load(dtype: torch.dtype) -> Any:
            model: Any = AutoModelForCausalLM.from_pretrained(
                folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
            )
            return model.to(device).requires_grad_(False)

        self._exact = load(torch.float32)
        self._rounded = load(dtype)
        tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        self._token_texts = tokenizer.convert_ids_to_tokens(list(range(self._exact.config.vocab_size)))
        for module in self._rounded.base_model.modules():
            if fp8 and isinstance(module, nn.Linear):
                module.weight.data = _through_fp8(module.weight.data)
                module.register_forward_pre_hook(lambda _, inputs: _through_fp8(inputs[0]))

    def logits(self, tokens: list[int]) -> tuple[Tensor, Tensor]:
        """The exact logits after each token, and the rounded ones."""
        return _logits(self._exact, tokens), _logits(self._rounded, tokens)

    def process(self, logits: Tensor, prompt: list[int], output: list[int], options: dict[str, Any]) -> Tensor:
        """Apply a job's logits processors to the logits from which each token of its output was drawn."""
        logits = logits.clone()
        for token, bias in options.get("logit_bias", {}).items():
            logits[:, token] += bias
        penalty = options.get("repetition_penalty", 1)
        for place, row in enumerate(logits):
            seen = list({*prompt, *output[:place]})
            row[seen] = torch.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty)
            counts = torch.tensor(output[:place], dtype=torch.long).bincount(minlength=len(row))
            row -= options.get("frequency_penalty", 0) * counts
        if pattern := options.get("guided_regex"):  # It repeats one class of characters, past the output's end.
            banned = [not re.fullmatch(pattern.partition("{")[0], text) for text in self._token_texts]
            logits[:, torch.tensor(banned)] = -torch.inf
        return logits


@torch.inference_mode()
def _logits(model: Any, tokens: list[int]) -> Tensor:
    """In pieces, since eager attention over a long prompt would take tens of GB."""
    pieces = []
    cache = None
    for piece in torch.tensor([tokens], device=model.device).split(_TOKENS_AT_ONCE, dim=1):
        output = model(piece, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        pieces.append(output.logits[0].float().cpu())
    return torch.cat(pieces)


def _through_fp8(x: Tensor) -> Tensor:
    """Round each row to fp8, with a scale of its own."""
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / torch.finfo(torch.float8_e4m3fn).max
    return ((x.float() / scale).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)
