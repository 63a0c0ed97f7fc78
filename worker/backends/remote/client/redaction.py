"""Masks secrets in text that comes from a server or a library, even where only a part of one is repeated."""

import re
from collections.abc import Iterable

MASK = "***"

_FRAGMENT_LENGTH = 6
"""A word that shares this many characters in a row with a secret is masked."""
_WORD = re.compile(r"""[^\s"'`,;()<>\[\]{}]+""")
_ELLIPSIS = re.compile(r"\*{2,}|\.{3,}|x{4,}|…|•+")
_PUNCTUATION = re.compile(r"[.:=&?/@!]")
_SHORTEST_REMNANT = 3


class Redactor:
    """Masks whole words, so that what stood next to a fragment of a secret goes too."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets = {secret for secret in secrets if secret}
        self._fragments = {fragment for secret in self._secrets for fragment in _fragments(secret)}

    def redact(self, text: str) -> str:
        if not self._secrets:
            return text
        for secret in self._secrets:
            if len(secret) >= _FRAGMENT_LENGTH:
                text = text.replace(secret, MASK)
        return _WORD.sub(self._mask_if_secret, text)

    def _mask_if_secret(self, match: re.Match[str]) -> str:
        word = match.group()
        if self._is_secret(word):
            return MASK
        return word

    def _is_secret(self, word: str) -> bool:
        if not self._fragments.isdisjoint(_fragments(word)):
            return True
        if word in self._secrets or not self._secrets.isdisjoint(_PUNCTUATION.split(word)):
            return True
        # Servers abbreviate a key to its ends, as in sk-ab****wxyz.
        remnants = _ELLIPSIS.split(word)
        if len(remnants) == 1:
            return False
        parts = [part for remnant in remnants for part in _PUNCTUATION.split(remnant)]
        return any(len(part) >= _SHORTEST_REMNANT and part in secret for part in parts for secret in self._secrets)


def _fragments(text: str) -> list[str]:
    return [text[start : start + _FRAGMENT_LENGTH] for start in range(len(text) - _FRAGMENT_LENGTH + 1)]
