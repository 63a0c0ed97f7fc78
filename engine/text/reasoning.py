"""Separates a reasoning model's reasoning from its answer, for the option `split_reasoning`."""

from collections.abc import Sequence
from typing import NamedTuple

from engine.core.messages import Prefill
from engine.text import harmony
from engine.text.detokenizer import Detokenizer, Vocabulary
from engine.text.prefill import Markup, find_prefill, markup_of
from engine.text.reasoning_splitter import CLOSING_MARKERS, ReasoningSplitter
from engine.text.tokenizer import Tokenizer

_NO_MARKUP = Markup()


class ReasoningTokens(NamedTuple):
    """The bounds of a model's reasoning. A grammar needs them, because it applies only to the answer."""

    opening: int | None
    """The token with which the model may begin to reason. It is None if the prompt has begun the reasoning."""
    closing: Prefill | None
    """The text from which to read on until the reasoning closes. It is None if there can be no reasoning."""


def reasoning_tokens(prompt: Sequence[int], tokenizer: Tokenizer) -> ReasoningTokens:
    """Find how the reasoning that follows this prompt would open and close."""
    markup = markup_of(tokenizer)
    prefill = find_prefill(prompt, tokenizer.verbatim, markup)
    splitter = ReasoningSplitter(prefill, is_constrained=True)
    if splitter.in_answer:
        return ReasoningTokens(None, None)
    if splitter.has_begun:
        return ReasoningTokens(None, prefill)
    openings = [*CLOSING_MARKERS, harmony.CHANNEL]
    if prefill.text.endswith(harmony.ASSISTANT_START):
        openings.insert(0, harmony.CHANNEL)
    for opening in openings:
        if opening in markup.marker_tokens:
            return ReasoningTokens(markup.marker_tokens[opening], prefill)
    return ReasoningTokens(None, None)


class ReasoningParser:
    """Wraps a detokenizer, keeps the reasoning, and emits only the answer."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        verbatim: Vocabulary,
        prompt: Sequence[int],
        markup: Markup = _NO_MARKUP,
        is_constrained: bool = False,
    ) -> None:
        self._detokenizer = detokenizer
        self._verbatim = verbatim
        self._splitter = ReasoningSplitter(find_prefill(prompt, verbatim, markup), is_constrained)
        self.skipped = ""
        """The marker that the last token completed, or that token if it is special and was left out of the answer."""

    @property
    def reasoning(self) -> str:
        """The reasoning so far, without its markers."""
        return self._splitter.reasoning

    def add(self, token: int) -> str:
        """Take the next token, and return the text that it adds to the answer."""
        text = self._detokenizer.add(token)
        if text or not self._detokenizer.vocabulary.skips(token):
            answer = self._splitter.add(text)
            self.skipped = self._splitter.take_marker()
            return answer
        special_token = self._verbatim.token_text(token)
        answer = self._splitter.add_skipped(special_token)
        self.skipped = self._splitter.take_marker()
        if not self.skipped and not self._splitter.in_reasoning:
            self.skipped = special_token
        return answer

    def flush(self) -> str:
        """End the output, and return the text of the answer that was still held back."""
        return self._splitter.flush()
