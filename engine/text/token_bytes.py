"""Finds the bytes of a token that holds part of a character, which the token's text cannot show."""

import re
from functools import lru_cache

from engine.text.detokenizer import INCOMPLETE
from engine.text.tokenizer import Tokenizer

_FALLBACK_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
"""How a vocabulary with byte fallback names the token of one byte."""


def _byte_level_alphabet() -> dict[str, int]:
    """The byte that each character stands for in a byte-level vocabulary, as GPT-2 defined them."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(0x100) if byte not in printable]
    alphabet = {chr(byte): byte for byte in printable}
    for code_point, byte in enumerate(others, start=0x100):
        alphabet[chr(code_point)] = byte
    return alphabet


_BYTE_LEVEL_ALPHABET = _byte_level_alphabet()


class TokenBytes(dict[int, tuple[int, ...] | None]):
    """A cache of each token's bytes. They are None for a text without U+FFFD, whose UTF-8 they simply are."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __missing__(self, token: int) -> tuple[int, ...] | None:
        text = self._tokenizer.verbatim.token_text(token)
        self[token] = None
        if INCOMPLETE in text:
            token_bytes = _bytes_of_piece(self._tokenizer.pretrained.convert_ids_to_tokens(token))
            self[token] = tuple(token_bytes)
        return self[token]


@lru_cache(maxsize=2)
def token_bytes_of(tokenizer: Tokenizer) -> TokenBytes:
    """The cache that all of a tokenizer's jobs share."""
    return TokenBytes(tokenizer)


def _bytes_of_piece(piece: str) -> bytes:
    """The bytes that an entry of the vocabulary stands for."""
    fallback = _FALLBACK_PIECE.fullmatch(piece)
    if fallback:
        return bytes.fromhex(fallback[1])
    if all(character in _BYTE_LEVEL_ALPHABET for character in piece):
        return bytes(_BYTE_LEVEL_ALPHABET[character] for character in piece)
    return piece.replace("▁", " ").encode()  # SentencePiece has entries for U+FFFD itself.
