"""The growing output of one choice. Each token passes through the detokenizer and then the stop string filter."""

from array import array

from engine.results import Choice, Delta, FinishReason, TokenDelta, TokenLogprob
from engine.text.detokenizer import Detokenizer
from engine.text.reasoning import ReasoningParser
from engine.text.request import ResolvedRequest
from engine.text.stop_strings import MinTokensStopFilter, StopFilter
from engine.text.tokenizer import Tokenizer


class ChoiceOutput:
    """The tokens and the text of one choice. No token may be added once it has a finish reason."""

    __slots__ = (
        "_detokenizer",
        "_eos_token_ids",
        "_max_tokens",
        "_text_length",
        "_texts",
        "finish_reason",
        "index",
        "stop_filter",
        "token_ids",
    )

    def __init__(self, index: int, request: ResolvedRequest, tokenizer: Tokenizer) -> None:
        spec = request.spec
        options = request.options
        self.index = index
        self.token_ids = array("i")
        self.finish_reason: FinishReason | None = None
        self._eos_token_ids = spec.eos_token_ids
        self._max_tokens = spec.max_tokens
        self._texts: list[str] = []
        self._text_length = 0

        vocabulary = tokenizer.vocabulary if options.skip_special_tokens else tokenizer.verbatim
        detokenizer = Detokenizer(vocabulary, spec.prompt, request.continues_output)
        self._detokenizer: Detokenizer | ReasoningParser = detokenizer
        if options.split_reasoning:
            self._detokenizer = ReasoningParser(detokenizer, tokenizer.verbatim, spec.prompt)

        self.stop_filter: StopFilter
        if options.min_tokens:
            self.stop_filter = MinTokensStopFilter(options.stop, options.include_stop_str_in_output, options.min_tokens)
        else:
            self.stop_filter = StopFilter(options.stop, options.include_stop_str_in_output)

    def add(self, token: int) -> Delta | None:
        """Take the next token, and return the text that it lets the caller see, if any."""
        self.token_ids.append(token)
        is_eos = token in self._eos_token_ids
        if is_eos and not self.stop_filter.includes_stop:
            return self.finish("stop")
        text = self.stop_filter.add(self._detokenizer.add(token))
        if is_eos or self.stop_filter.stopped:
            return self.finish("stop", text)
        if len(self.token_ids) == self._max_tokens:
            return self.finish("length", text)
        return self._append(text)

    def finish(self, reason: FinishReason, text: str = "") -> Delta | None:
        """End the choice. The last delta has `text`, and then any text that was still held back."""
        self.finish_reason = reason
        text += self.stop_filter.held
        if isinstance(self._detokenizer, ReasoningParser):
            text += self._detokenizer.held
        return self._append(text)

    def to_choice(self, logprobs: tuple[TokenLogprob, ...] | None) -> Choice:
        """The choice as it stands. One that has not finished counts as cancelled."""
        reasoning = self._detokenizer.reasoning if isinstance(self._detokenizer, ReasoningParser) else None
        reason = self.finish_reason or "cancelled"
        return Choice(self.index, "".join(self._texts), reason, tuple(self.token_ids), logprobs, reasoning)

    def _append(self, text: str) -> Delta | None:
        if not text:
            return None
        self._texts.append(text)
        offset = self._text_length
        self._text_length = offset + len(text)
        return Delta(self.index, offset, text)


class ChoiceOutputWithTokens(ChoiceOutput):
    """For `return_token_ids`: each delta has the tokens since the previous one. The last may have no text."""

    _tokens_sent = 0

    def _append(self, text: str) -> Delta | None:
        token_offset = self._tokens_sent
        new_tokens = tuple(self.token_ids[token_offset:])
        delta = super()._append(text)
        if delta is None:
            if not self.finish_reason or not new_tokens:
                return None
            delta = Delta(self.index, self._text_length, "")
        self._tokens_sent += len(new_tokens)
        return TokenDelta.of(delta, token_offset, new_tokens)
