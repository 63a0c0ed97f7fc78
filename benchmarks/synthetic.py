"""Made-up models: a config, and a byte-level tokenizer of the right size."""

from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast


def shape(kind: str, vocab: int, width: int, inner: int, layers: int, heads: tuple[int, int, int]) -> dict[str, Any]:
    """`heads` is (query heads, KV heads, head size)."""
    return {
        "model_type": kind,
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        "max_position_embeddings": 8192,
    }


def save_shape(folder: Path, config: dict[str, Any]) -> str:
    AutoConfig.for_model(**config).save_pretrained(folder)
    words = ("Ġ" + "".join(letters) for letters in product(ascii_lowercase, repeat=4))
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += islice(words, config["vocab_size"] - len(tokens))
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return str(folder)


def save_tiny(folder: Path) -> str:
    """A model that loads in a moment, with random weights."""
    save_shape(folder, shape("llama", 320, 32, 64, 1, (2, 1, 16)) | {"max_position_embeddings": 32768})
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    return str(folder)
