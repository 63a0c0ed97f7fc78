"""What a model's config says about running it. A short comparison of logits cannot see these limits."""

from typing import Any

from torch.nn import Embedding

from engine.errors import ModelError

_UNSTATED_CONTEXT = 2048
_PAGED_LAYERS = {"full_attention", "sliding_attention"}
# Settings that change attention only far from a sequence's beginning, or only through the mask.
_OTHER_ATTENTION = ("attention_chunk_size", "index_topk", "keep_window_size", "alibi", "use_bidirectional_attention")
# Without `layer_types`, a config does not say which layers its window is for. In these it is all.
_WINDOW_IN_EVERY_LAYER = {"mistral", "ministral3", "mixtral", "phi3", "phimoe", "qwen3_moe", "starcoder2"}


def cannot_run(name: str, cause: str) -> ModelError:
    return ModelError(f"Cannot run {name!r}: {cause}.")


def context_tokens(name: str, config: Any, wanted: int | None) -> int:
    """Dynamic RoPE depends on what the model ran before, so no model goes past its stated context."""
    text = config.get_text_config()
    lengths = [getattr(text, key, None) for key in ("max_position_embeddings", "max_seq_len", "context_length")]
    stated: int | None = next((length for length in lengths if length and length > 0), None)
    if wanted and stated and wanted > stated:
        raise cannot_run(name, f"max_model_len is {wanted}, but the model's context is {stated} tokens")
    return wanted or min(stated or _UNSTATED_CONTEXT, rope_switch(config) or 2**31)


def rope_switch(config: Any) -> int | None:
    """The length past which LongRoPE turns every token of a pass by other angles."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return int(rope["original_max_position_embeddings"]) if rope.get("rope_type") == "longrope" else None


def why_not_paged(config: Any, context: int) -> str | None:
    text = config.get_text_config()
    kinds = set(getattr(text, "layer_types", None) or ())
    if kinds - _PAGED_LAYERS:
        return f"it has layers of type {', '.join(sorted(kinds - _PAGED_LAYERS))}"
    if settings := [key for key in _OTHER_ATTENTION if getattr(text, key, None) not in (None, False, "vision")]:
        return f"its attention has {settings[0]}"
    window = getattr(text, "sliding_window", None) or context
    if not kinds and window < context and text.model_type not in _WINDOW_IN_EVERY_LAYER:
        return "its config does not say which layers have the sliding window"
    return why_not_batched(config, context)


def why_not_batched(config: Any, context: int) -> str | None:
    """Why a sequence's result would depend on the others in its pass."""
    if context > (rope_switch(config) or context):
        return "its LongRoPE changes with the longest sequence in a pass"
    if getattr(config.get_text_config(), "attn_temperature_tuning", None):
        return "its attention depends on a token's place in the pass"
    return None


def layer_window(config: Any, layer: int) -> int | None:
    """Some models apply their sliding window only through the mask, which the paged path does not build."""
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[layer] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None) or None


def flops(model: Any) -> tuple[int, int]:
    """Of a token's matrix products in the layers, and in the head. Attention itself is left out."""
    text, total = model.config.get_text_config(), 0
    for name, weight in model.base_model.named_parameters():
        if weight.ndim == 3 and "expert" in name:  # A token meets only some.
            total += weight[0].numel() * (getattr(text, "num_experts_per_tok", None) or 1)
        elif weight.ndim == 2 and not isinstance(model.base_model.get_submodule(name.rpartition(".")[0]), Embedding):
            total += weight.numel()
    head = getattr(model.get_output_embeddings(), "weight", None)
    return 2 * total, 0 if head is None else 2 * head.numel()
