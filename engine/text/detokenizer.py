"""A stream of token ids as a stream of whole characters."""

from collections.abc import Callable, Sequence

Decode = Callable[[list[int]], str]

_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = range(4, 12)


class Detokenizer:
    """Decodes a short window, since a token's text depends on the token before it.

    tokenizers' own DecodeStream raises on invalid UTF-8 and can leak the prompt, so it is not used.
    A character that the stream ends inside is never given out.
    """

    def __init__(self, decode: Decode, prompt: Sequence[int]) -> None:
        self._decode = decode
        for length in _CONTEXT_TOKENS:
            self._window = list(prompt[-length:])
            text = decode(self._window)
            if not text.startswith(_INCOMPLETE):
                break
        self._context = len(self._window)  # tokens of the window that are wholly given out
        self._given = len(text)  # characters of the window that are given out

    def add(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_INCOMPLETE)
        new = whole[self._given :]
        if len(whole) < len(text):
            self._given += len(new)
        elif len(text) == self._given and self._context == len(self._window) - 1 and self._is_silent(token):
            self._window.pop()
        else:
            del self._window[: self._context]
            self._context = len(self._window)
            self._given = len(self._decode(self._window))
        return new

    def _is_silent(self, token: int) -> bool:
        """A skipped special token is no context: after it, a leading space would be dropped."""
        return not self._decode([token, token])
