"""Incremental detokenisation: turns a stream of token ids into a stream of whole characters."""

from collections.abc import Callable, Sequence

INCOMPLETE = "\ufffd"
"""What a decoder writes for the bytes of an incomplete character."""
_PROMPT_CONTEXT_LENGTHS = range(4, 12)


class Vocabulary(dict[int, str]):
    """A cache of the text that each token adds after whole characters. It is "" if only decoding can tell.

    `context_free` says that the decoder's text for a token does not depend on which token it follows.
    """

    def __init__(self, decode: Callable[[list[int]], str], context_free: bool) -> None:
        self.decode = decode
        self._context_free = context_free

    def __missing__(self, token: int) -> str:
        alone = self.decode([token])
        text = ""
        if self._context_free and INCOMPLETE not in alone:
            # A decoder may strip the first token's leading space, so take the text of the second of two.
            text = self.decode([token, token])[len(alone) :]
        self[token] = text
        return text

    def token_text(self, token: int) -> str:
        """The text of one token by itself, with U+FFFD for a part of a character."""
        return self[token] or self.decode([token])

    def skips(self, token: int) -> bool:
        """Whether the token never adds any text, as a special token does that the decoder leaves out."""
        return not self[token] and not self.decode([token, token])


class Detokenizer:
    """Looks up the text of most tokens, and decodes a short window of recent tokens for the rest.

    The DecodeStream of the tokenizers library is not used, because it raises on invalid UTF-8 and can leak the prompt.
    If the stream ends inside a character, that character is never emitted.
    """

    __slots__ = (
        "_at_character_boundary",
        "_decode",
        "_emitted_characters",
        "_emitted_tokens",
        "_last_looked_up",
        "_window",
        "vocabulary",
    )

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int], continues_output: bool = False) -> None:
        """With `continues_output`, the prompt ends with earlier output. If that ends inside a character, the character
        is emitted once it is complete."""
        self.vocabulary = vocabulary
        self._decode = vocabulary.decode
        # Begin with the shortest ending of the prompt that does not start inside a character.
        for length in _PROMPT_CONTEXT_LENGTHS:
            self._window = list(prompt[-length:])
            text = self._decode(self._window)
            if not text.startswith(INCOMPLETE):
                break
        emitted = text.rstrip(INCOMPLETE) if continues_output else text
        # These two say how much of the window has been emitted. A token counts only once all of it has.
        self._emitted_tokens = len(self._window)
        self._emitted_characters = len(emitted)
        self._at_character_boundary = bool(text) and not text.endswith(INCOMPLETE)
        self._last_looked_up: int | None = None

    def add(self, token: int) -> str:
        """Take the next token, and return the characters that it completes."""
        if self._at_character_boundary:
            text = self.vocabulary[token]
            if text:
                self._last_looked_up = token
                return text
        return self._decode_in_window(token)

    def _decode_in_window(self, token: int) -> str:
        if self._last_looked_up is not None:  # Tokens that were looked up have bypassed the window.
            self._restart_window([self._last_looked_up])
            self._last_looked_up = None
        self._window.append(token)
        text = self._decode(self._window)
        complete_text = text.rstrip(INCOMPLETE)
        new_text = complete_text[self._emitted_characters :]
        self._at_character_boundary = bool(text) and complete_text == text
        if complete_text != text:
            self._emitted_characters += len(new_text)
        elif not new_text and self._is_skipped_special_token(token):
            self._window.pop()  # If it stayed as the context, the next token's leading space would be dropped.
        else:
            self._restart_window(self._window[self._emitted_tokens :])
        return new_text

    def _is_skipped_special_token(self, token: int) -> bool:
        is_only_new_token = self._emitted_tokens == len(self._window) - 1
        return is_only_new_token and self.vocabulary.skips(token)

    def _restart_window(self, emitted: list[int]) -> None:
        self._window = emitted
        self._emitted_tokens = len(emitted)
        self._emitted_characters = len(self._decode(emitted))
