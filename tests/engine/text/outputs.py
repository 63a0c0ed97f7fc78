"""Turns a written-out answer into a choice, with a real tokenizer and no model."""

from pathlib import Path

from engine.config import EngineConfig
from engine.core.messages import Sampling, Submit
from engine.options import parse_options
from engine.text.choice_output import ChoiceOutput
from engine.text.request import ResolvedRequest
from engine.text.tokenizer import Tokenizer
from tests.models import byte_tokenizer

HARMONY_TOKENS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
EOS_TEXTS = ("</s>", "<|return|>", "<|call|>")


def load(folder: Path, pretrained):
    pretrained.save_pretrained(folder)
    return Tokenizer(EngineConfig(model=str(folder)))


def tokenizer_with(folder: Path, special=(), plain=()):
    """The byte tokenizer, with more special tokens, and with added tokens that are not special."""
    pretrained = byte_tokenizer()
    pretrained.add_tokens(list(special), special_tokens=True)
    pretrained.add_tokens(list(plain))
    return load(folder, pretrained)


def ids(tokenizer, text):
    return tuple(tokenizer.pretrained.encode(text, add_special_tokens=False))


def spelled(tokenizer, text):
    """The text in ordinary tokens, even where it looks like a special one."""
    return tuple(token for character in text for token in ids(tokenizer, character))


def choice_of(tokenizer, output, prompt="a", **written_options):
    """The choice of a model that writes this text or these tokens, and then runs out of tokens."""
    tokens = ids(tokenizer, output) if isinstance(output, str) else output
    options = parse_options(written_options)
    eos_encodings = [] if options.ignore_eos else [ids(tokenizer, text) for text in EOS_TEXTS]
    eos_token_ids = frozenset(encoding[0] for encoding in eos_encodings if len(encoding) == 1)
    spec = Submit(0, ids(tokenizer, prompt), ((0, ()),), Sampling(0, 0, 1, 0), len(tokens), eos_token_ids)
    choice_output = ChoiceOutput(0, ResolvedRequest(spec, options), tokenizer)
    streamed = ""
    for token in tokens:
        delta = choice_output.add(token)
        if delta:
            assert delta.offset == len(streamed)
            streamed += delta.text
        if choice_output.finish_reason:
            break
    choice = choice_output.to_choice(None)
    assert choice.text == streamed
    return choice
