"""Loads a model's tokenizer from transformers."""

from typing import Any

from engine.config import EngineConfig
from engine.errors import ModelError


def load_tokenizer(config: EngineConfig) -> Any:
    """Load the model's tokenizer from transformers, or raise ModelError."""
    from transformers import AutoTokenizer  # The import takes seconds, during which the step loop can be starting.

    try:
        return AutoTokenizer.from_pretrained(
            config.model, revision=config.revision, trust_remote_code=config.trust_remote_code
        )
    except (OSError, ValueError, ImportError) as error:
        raise ModelError(f"Cannot load the tokenizer of {config.model!r}: {error}") from error
