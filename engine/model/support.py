"""What a model's config says about running it paged. A short comparison of logits cannot see these limits."""

from typing import Any

from engine.errors import ModelError

_UNSTATED_CONTEXT = 2048


def check_supported(name: str, config: Any) -> None:
    text = config.get_text_config()
    other_layers = set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if config.is_encoder_decoder:
        cause = "it is an encoder-decoder"
    elif other_layers:
        cause = f"it has layers of type {', '.join(sorted(other_layers))}"
    elif getattr(config, "quantization_config", None):
        cause = "it is quantised"
    else:
        return
    raise unsupported(name, cause)


def unsupported(name: str, cause: str) -> ModelError:
    return ModelError(f"Cannot run {name!r}: {cause}. Choose a decoder model whose layers all use attention.")


def context_tokens(config: Any) -> int:
    """Dynamic RoPE and LongRoPE change with the batch's longest sequence, so they keep their first length."""
    text = config.get_text_config()
    limit: int = getattr(text, "max_position_embeddings", None) or _UNSTATED_CONTEXT
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return min(limit, int(rope["original_max_position_embeddings"]))
    return limit


def layer_window(config: Any, layer: int) -> int | None:
    """Some models apply their sliding window only through the mask, which the paged path does not build."""
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[layer] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None) or None
