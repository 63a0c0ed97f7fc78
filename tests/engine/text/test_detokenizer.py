import random

import pytest
from tokenizers import Tokenizer, decoders, models

from engine.text.detokenizer import Detokenizer, Vocabulary
from tests.models import VOCAB, byte_tokenizer

BYTES = byte_tokenizer().backend_tokenizer


def texts(tokenizer, prompt, tokens):
    """The same with and without looking tokens up."""
    detokenizers = (Detokenizer(Vocabulary(tokenizer.decode, looks_up), prompt) for looks_up in (True, False))
    quick, slow = ([detokenizer.add(token) for token in tokens] for detokenizer in detokenizers)
    assert quick == slow
    return quick


def encode(text):
    return BYTES.encode(text, add_special_tokens=False).ids


def test_a_character_comes_out_once_it_is_whole():
    assert texts(BYTES, encode("x"), encode("é🦊!")) == ["", "é", "", "", "", "🦊", "!"]


def test_a_prompt_that_ends_inside_a_character_does_not_leak():
    tokens = encode("abc🦊 run")
    assert "".join(texts(BYTES, tokens[:5], tokens[5:])) == " run"


@pytest.mark.parametrize("seed", range(50))
def test_any_bytes_give_the_text_of_decoding_them_at_once(seed):
    rng = random.Random(seed)
    tokens = [t for _ in range(60) for t in rng.choice([[rng.randrange(VOCAB)], encode("中"), encode("🦊"), [1]])]
    assert "".join(texts(BYTES, encode("é" * seed), tokens)) == BYTES.decode(tokens).rstrip("\ufffd")


def test_sentencepiece_keeps_leading_spaces_and_runs_of_bytes():
    names = ["<s>", "▁one", "▁two", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    han = [4 + byte for byte in "中".encode()]
    assert "".join(texts(tokenizer, [0, 1], [2, 0, 0, 1, 3, 3, 2])) == " two one   two"
    assert "".join(texts(tokenizer, [1, *han * 3], [*han * 2, 1])) == "中中 one"
