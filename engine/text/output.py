"""One choice's output while it grows."""

from array import array

from engine.results import Choice, Delta, FinishReason, TokenDelta, TokenLogprob
from engine.text.detokenizer import Detokenizer
from engine.text.request import ResolvedRequest
from engine.text.stops import LateStopFilter, StopFilter
from engine.text.thinking import Thinking
from engine.text.tokenizer import Tokenizer


class Output:
    """The loop runs past a stop string before it hears of it; tokens after the end are ignored here."""

    __slots__ = ("_detokenizer", "_eos", "_length", "_most", "_pieces", "finish_reason", "index", "stops", "token_ids")

    def __init__(self, index: int, request: ResolvedRequest, tokenizer: Tokenizer) -> None:
        spec, options = request.spec, request.options
        self.index = index
        self.token_ids = array("i")
        self.finish_reason: FinishReason | None = None
        self._eos, self._most = spec.eos_token_ids, spec.max_tokens
        vocabulary = tokenizer.vocabulary if options.skip_special_tokens else tokenizer.verbatim
        answer = Detokenizer(vocabulary, spec.prompt, request.goes_on)
        self._detokenizer = Thinking(answer, tokenizer.verbatim, spec.prompt) if options.split_reasoning else answer
        stops = (options.stop, options.include_stop_str_in_output)
        self.stops = LateStopFilter(*stops, options.min_tokens) if options.min_tokens else StopFilter(*stops)
        self._pieces: list[str] = []
        self._length = 0

    def add(self, token: int) -> Delta | None:
        self.token_ids.append(token)
        if token in self._eos:
            return self.finish("stop", self.stops.add(self._detokenizer.add(token)) if self.stops.includes else "")
        text = self.stops.add(self._detokenizer.add(token))
        if self.stops.stopped:
            return self.finish("stop", text)
        if len(self.token_ids) == self._most:
            return self.finish("length", text)
        return self._append(text)

    def finish(self, reason: FinishReason, text: str = "") -> Delta | None:
        self.finish_reason = reason
        undecided = self._detokenizer.held if isinstance(self._detokenizer, Thinking) else ""
        return self._append(text + self.stops.held + undecided)

    def choice(self, logprobs: tuple[TokenLogprob, ...] | None) -> Choice:
        reasoning = self._detokenizer.reasoning if isinstance(self._detokenizer, Thinking) else None
        reason = self.finish_reason or "cancelled"
        return Choice(self.index, "".join(self._pieces), reason, tuple(self.token_ids), logprobs, reasoning)

    def _append(self, text: str) -> Delta | None:
        if not text:
            return None
        self._pieces.append(text)
        offset = self._length
        self._length = offset + len(text)
        return Delta(self.index, offset, text)


class OutputWithTokens(Output):
    """Its deltas carry the tokens since the last. The final one may have tokens and no text."""

    _tokens_given = 0

    def _append(self, text: str) -> Delta | None:
        offset, tokens = self._length, tuple(self.token_ids[self._tokens_given :])
        if not super()._append(text) and not (self.finish_reason and tokens):
            return None
        self._tokens_given += len(tokens)
        return TokenDelta.of(Delta(self.index, offset, text), self._tokens_given - len(tokens), tokens)
