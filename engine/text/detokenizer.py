"""A stream of token ids as a stream of whole characters."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = range(4, 12)


class Vocabulary(dict[int, str]):
    """The text that a token adds after whole characters, or "" if that takes decoding to know.

    `independent` says that the decoder's text for a token does not depend on which token it follows.
    """

    def __init__(self, decode: Callable[[list[int]], str], independent: bool) -> None:
        self.decode = decode
        self._independent = independent

    def __missing__(self, token: int) -> str:
        # As the first token, it might lose a leading space.
        once = self.decode([token])
        known = self._independent and _INCOMPLETE not in once
        self[token] = self.decode([token, token])[len(once) :] if known else ""
        return self[token]

    def spell(self, token: int) -> str:
        """The token alone, with U+FFFD for a part of a character."""
        return self[token] or self.decode([token])


class Detokenizer:
    """Looks most tokens up, and decodes a short window for the rest.

    tokenizers' own DecodeStream raises on invalid UTF-8 and can leak the prompt, so it is not used.
    A character that the stream ends inside is never given out.
    """

    __slots__ = ("_after_whole", "_context", "_decode", "_given", "_looked_up", "_vocabulary", "_window")

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int], goes_on: bool = False) -> None:
        """With `goes_on`, the prompt is earlier output, so a character that it ends inside is still to be given."""
        self._vocabulary, self._decode = vocabulary, vocabulary.decode
        for length in _CONTEXT_TOKENS:
            self._window = list(prompt[-length:])
            text = self._decode(self._window)
            if not text.startswith(_INCOMPLETE):
                break
        self._context = len(self._window)  # tokens of the window that are wholly given out
        self._given = len(text.rstrip(_INCOMPLETE) if goes_on else text)  # characters of the window that are given out
        self._after_whole = bool(text) and not text.endswith(_INCOMPLETE)
        self._looked_up: int | None = None

    def add(self, token: int) -> str:
        if self._after_whole and (piece := self._vocabulary[token]):
            self._looked_up = token
            return piece
        if self._looked_up is not None:
            self._start_window([self._looked_up])
            self._looked_up = None
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_INCOMPLETE)
        new = whole[self._given :]
        self._after_whole = bool(text) and whole == text
        if whole != text:
            self._given += len(new)
        elif not new and self._context == len(self._window) - 1 and not self._decode([token, token]):
            self._window.pop()  # A skipped special token is no context: after it, a leading space would be dropped.
        else:
            self._start_window(self._window[self._context :])
        return new

    def _start_window(self, tokens: list[int]) -> None:
        self._window, self._context, self._given = tokens, len(tokens), len(self._decode(tokens))
