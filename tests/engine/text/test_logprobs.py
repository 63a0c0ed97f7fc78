"""The bytes of the tokens in log-probabilities."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from engine.core.messages import PROMPT, PositionLogprobs
from engine.text.logprobs import LogprobsCollector
from tests.engine.text.outputs import ids, load

TEXT = "".join(map(chr, range(1, 0x100))) + " 中🦊\ufffd ω"


def entries_of(tokenizer, tokens):
    """The entries of the same tokens as a choice, as alternatives, and as a prompt after its first token."""
    collector = LogprobsCollector((0, *tokens), tokenizer)
    for position, token in enumerate(tokens, start=1):
        collector.add(PositionLogprobs(0, PROMPT, position, -1.0, (), ()))
        collector.add(PositionLogprobs(0, 0, len(tokens) + position, -1.0, (token,), (-1.0,)))
    choice = collector.of_choice(0, tokens)
    return choice, [entry.top_logprobs[0] for entry in choice], collector.of_prompt()[1:]


def check_bytes_join_to_the_text(tokenizer):
    for entries in entries_of(tokenizer, ids(tokenizer, TEXT)):
        assert b"".join(bytes(entry.bytes or entry.token.encode()) for entry in entries) == TEXT.encode()
        assert all((entry.bytes is not None) == ("\ufffd" in entry.token) for entry in entries)


def test_a_byte_level_vocabulary_gives_the_bytes_of_parts_of_characters(tmp_path):
    # These make a blank with two bytes of 中, and all of U+FFFD.
    merges = [("Ġ", "ä"), ("Ġä", "\xb8"), ("ï", "¿"), ("ï¿", "½")]
    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = load(tmp_path, PreTrainedTokenizerFast(tokenizer_object=backend))
    check_bytes_join_to_the_text(tokenizer)
    partial, beyond_the_vocabulary = entries_of(tokenizer, (names.index("Ġä\xb8"), 999))[0]
    assert (partial.token, partial.bytes) == (" \ufffd", (0x20, 0xE4, 0xB8))
    assert (beyond_the_vocabulary.token, beyond_the_vocabulary.bytes) == ("", None)


def test_a_vocabulary_with_byte_fallback_gives_them_too(tmp_path):
    names = ["▁", "é", "\ufffd", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, [], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    check_bytes_join_to_the_text(load(tmp_path, PreTrainedTokenizerFast(tokenizer_object=backend)))
