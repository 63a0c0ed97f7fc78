"""Checks that a server's token ids mean the same as those of the worker's tokenizer."""

from engine.config import ModelInfo
from engine.text.tokenizer import Tokenizer
from worker.backends.remote.tokens.dialects.base import TokenDialect
from worker.backends.remote.tokens.errors import TokensUnavailableError

_SAMPLED_TOKENS = 512


def check_vocabulary(dialect: TokenDialect, tokenizer: Tokenizer, model: ModelInfo) -> None:
    """Raise TokensUnavailableError unless both give the same text for the EOS tokens and a sample of the others.

    How the server would split a text does not matter, since it never gets one.
    """
    vocabulary = tokenizer.verbatim
    size = min(len(tokenizer.pretrained), model.vocab_size)
    added_tokens = tokenizer.pretrained.added_tokens_decoder
    spaced = range(size - 1, -1, -max(1, size // _SAMPLED_TOKENS))
    # Servers differ in how they write blanks, invalid bytes and unused tokens, so only words are compared.
    words = [token for token in spaced if token not in added_tokens and vocabulary.decode([token]).strip().isalnum()]
    tokens = [*sorted(token for token in model.eos_token_ids if token < size), *words]
    if _without_blanks(dialect.detokenize(tokens)) != _without_blanks(vocabulary.decode(tokens)):
        raise TokensUnavailableError("the server's vocabulary is not that of the model's tokenizer")


def _without_blanks(text: str) -> str:
    return "".join(text.split())
