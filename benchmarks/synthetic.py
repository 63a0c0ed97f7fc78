"""A model's folder without weights: a config, and a byte-level tokenizer of the right size."""

from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast


def save_shape(folder: Path, config: dict[str, Any]) -> str:
    AutoConfig.for_model(**config).save_pretrained(folder)
    words = ("Ġ" + "".join(letters) for letters in product(ascii_lowercase, repeat=4))
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += islice(words, config["vocab_size"] - len(tokens))
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return str(folder)
