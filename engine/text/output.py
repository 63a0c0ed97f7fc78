"""One choice's output while it grows."""

from array import array

from engine.core.messages import Submit
from engine.results import Choice, Delta, FinishReason
from engine.text.detokenizer import Detokenizer, Vocabulary
from engine.text.stops import StopFilter


class Output:
    """The loop runs past a stop string before it hears of it; tokens after the end are ignored here."""

    __slots__ = ("_detokenizer", "_eos", "_length", "_most", "_pieces", "finish_reason", "index", "stops", "token_ids")

    def __init__(self, index: int, spec: Submit, stops: tuple[str, ...], vocabulary: Vocabulary) -> None:
        self.index = index
        self.token_ids = array("i")
        self.finish_reason: FinishReason | None = None
        self._eos, self._most = spec.eos_token_ids, spec.max_tokens
        self._detokenizer = Detokenizer(vocabulary, spec.prompt)
        self.stops = StopFilter(stops)
        self._pieces: list[str] = []
        self._length = 0

    def add(self, token: int) -> Delta | None:
        self.token_ids.append(token)
        if token in self._eos:
            return self.finish("stop")
        text = self.stops.add(self._detokenizer.add(token))
        if self.stops.stopped:
            return self.finish("stop", text)
        if len(self.token_ids) == self._most:
            return self.finish("length", text)
        return self._append(text)

    def finish(self, reason: FinishReason, text: str = "") -> Delta | None:
        self.finish_reason = reason
        return self._append(text + self.stops.held)

    def choice(self) -> Choice:
        return Choice(self.index, "".join(self._pieces), self.finish_reason or "cancelled", tuple(self.token_ids))

    def _append(self, text: str) -> Delta | None:
        if not text:
            return None
        self._pieces.append(text)
        offset = self._length
        self._length = offset + len(text)
        return Delta(self.index, offset, text)
