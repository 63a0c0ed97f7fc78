"""Separates a reasoning model's reasoning from its answer, for the option `split_reasoning`."""

from collections.abc import Sequence
from typing import NamedTuple

from engine.text.detokenizer import Detokenizer, Vocabulary
from engine.text.tokenizer import Tokenizer

_CLOSING_MARKERS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel|>analysis<|message|>": "<|end|><|start|>assistant<|channel|>final<|message|>",
}
"""For each marker that opens reasoning, the marker that closes it."""
_PROMPT_TOKENS_SEARCHED = 40


class ReasoningTokens(NamedTuple):
    """The tokens around a model's reasoning. A grammar needs them, because it applies only to the answer."""

    opening: int | None
    """The token with which the model may begin to reason. It is None if the prompt has begun the reasoning."""
    closing: tuple[int, ...]
    """The tokens that end the reasoning. There are none if the model has no known markers."""


def reasoning_tokens(prompt: Sequence[int], tokenizer: Tokenizer) -> ReasoningTokens:
    """Find which tokens would open and close the reasoning that follows this prompt."""
    awaited = _closing_marker_awaited_by(prompt, tokenizer.verbatim)
    if awaited:
        return ReasoningTokens(None, tokenizer.encode_text(awaited, add_special_tokens=False))
    for opening, closing in _CLOSING_MARKERS.items():
        first_token = tokenizer.encode_text(opening, add_special_tokens=False)[0]
        if tokenizer.is_added_token(first_token) and opening.startswith(tokenizer.verbatim.token_text(first_token)):
            return ReasoningTokens(first_token, tokenizer.encode_text(closing, add_special_tokens=False))
    return ReasoningTokens(None, ())


def _closing_marker_awaited_by(prompt: Sequence[int], verbatim: Vocabulary) -> str | None:
    """Some chat templates end the prompt with an opening marker. For such a prompt, this is the closing marker."""
    ending = verbatim.decode(list(prompt[-_PROMPT_TOKENS_SEARCHED:])).rstrip()
    for opening, closing in _CLOSING_MARKERS.items():
        if ending.endswith(opening):
            return closing
    return None


class ReasoningParser:
    """Wraps a detokenizer, keeps the reasoning, and emits only the answer. Reasoning can only come first."""

    def __init__(self, detokenizer: Detokenizer, verbatim: Vocabulary, prompt: Sequence[int]) -> None:
        self._detokenizer = detokenizer
        self._verbatim_detokenizer = Detokenizer(verbatim, prompt)  # A marker may be a special token.
        self._closing_marker = _closing_marker_awaited_by(prompt, verbatim)  # It is None until reasoning has begun.
        self._reasoning = ""
        self._in_answer = False
        self._skips_whitespace = False
        self.held = ""
        """The first text of the output, which is held back while it may yet become an opening marker."""

    @property
    def reasoning(self) -> str:
        """The reasoning so far, without its markers."""
        if not self._closing_marker:
            return ""
        return self._reasoning.strip()

    def add(self, token: int) -> str:
        """Take the next token, and return the text that it adds to the answer."""
        text = self._detokenizer.add(token)
        if not self._in_answer:
            text = self._add_before_answer(text, self._verbatim_detokenizer.add(token))
        if self._skips_whitespace:
            text = text.lstrip()
            self._skips_whitespace = not text
        return text

    def _add_before_answer(self, text: str, verbatim_text: str) -> str:
        """Returns the beginning of the answer, if this token reaches it."""
        self._reasoning += verbatim_text
        if not self._closing_marker:
            self.held += text
            self._look_for_opening_marker()
        if self._closing_marker:
            return self._look_for_closing_marker(self._closing_marker, len(verbatim_text))
        beginning = self._reasoning.lstrip()
        if any(opening.startswith(beginning) for opening in _CLOSING_MARKERS):
            return ""
        # There is no reasoning, so all the output so far is the answer.
        self._in_answer = True
        answer = self.held
        self.held = ""
        return answer

    def _look_for_opening_marker(self) -> None:
        beginning = self._reasoning.lstrip()
        for opening, closing in _CLOSING_MARKERS.items():
            if beginning.startswith(opening):
                self._closing_marker = closing
                self._reasoning = beginning.removeprefix(opening)
                self.held = ""
                return

    def _look_for_closing_marker(self, marker: str, new_characters: int) -> str:
        """Returns the text after the marker, if the newest characters complete it."""
        recent_text = self._reasoning[-len(marker) - new_characters :]
        if marker not in recent_text:
            return ""
        self._in_answer = True
        self._skips_whitespace = True
        self._reasoning, _, answer = self._reasoning.partition(marker)
        return answer
