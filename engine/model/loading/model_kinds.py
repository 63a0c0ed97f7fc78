"""Refuses, by name, the kinds of model that do not generate text: embedding models, rerankers, encoders and others.

transformers would load some of these as causal language models without complaint, and they would write nonsense.
"""

from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

from engine.errors import ModelError
from engine.model.loading.model_config import cannot_run

_WHAT_TO_CHOOSE = (
    "Tokenmill generates text with decoder-only language models. Choose one of those, such as"
    " HuggingFaceTB/SmolLM2-135M-Instruct"
)
# These are endings of the class names that a config lists under `architectures`.
_GENERATING_CLASSES = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "WithLMHead")
_SCORING_CLASSES = ("ForSequenceClassification", "ForRanking", "ForRewardModel")
_LABELLING_CLASSES = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")


def wrong_kind_of_model(name: str, kind: str) -> ModelError:
    return cannot_run(name, f"it is {kind}. {_WHAT_TO_CHOOSE}")


def refuse_embedding_model(name: str, folder: Path) -> None:
    """Refuse a model that sentence-transformers pools into one vector. Its config.json may be that of any decoder."""
    modules_file = folder / "modules.json"
    if modules_file.is_file() and b"Pooling" in modules_file.read_bytes():
        raise wrong_kind_of_model(name, "an embedding model, which turns a text into a vector")


def refuse_unless_decoder_only(name: str, config: Any) -> None:
    """Refuse a model whose config shows that it is not a causal language model."""
    kind = _other_kind(config)
    if kind:
        raise wrong_kind_of_model(name, kind)
    has_own_causal_class = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not has_own_causal_class:
        cause = f"transformers has no causal language model of type {config.model_type}"
        raise cannot_run(name, f"{cause}. {_WHAT_TO_CHOOSE}")


def was_saved_without_head(config: Any) -> bool:
    """Whether the checkpoint is only a model's body.

    Embedding models are saved like that, but so are some older language models, whose head is their embedding.
    """
    if hasattr(config, "auto_map") or _was_saved_as(config, _GENERATING_CLASSES):
        return False
    return _was_saved_as(config, ("Model",))


def _other_kind(config: Any) -> str | None:
    if config.is_encoder_decoder:
        return "an encoder-decoder model, like T5 or BART"
    if not config.architectures or _was_saved_as(config, _GENERATING_CLASSES):
        return None
    if _was_saved_as(config, _SCORING_CLASSES):
        return "a reranker, a reward model or a classifier, which gives a text a score"
    if _was_saved_as(config, _LABELLING_CLASSES):
        return "a classifier, which labels parts of a text"
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return "an encoder like BERT, which is used for embeddings or to fill in masked words"
    return None


def _was_saved_as(config: Any, endings: tuple[str, ...]) -> bool:
    return any(class_name.endswith(endings) for class_name in config.architectures or ())
