"""One choice's output while it grows."""

from engine.core.messages import Submit
from engine.results import Choice, Delta, FinishReason
from engine.text.detokenizer import Detokenizer, Vocabulary
from engine.text.stops import StopFilter


class Output:
    """The loop runs past a stop string before it hears of it; tokens after the end are ignored here."""

    def __init__(self, index: int, spec: Submit, stops: tuple[str, ...], vocabulary: Vocabulary) -> None:
        self.index = index
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self._spec = spec
        self._detokenizer = Detokenizer(vocabulary, spec.prompt)
        self._stops = StopFilter(stops)
        self._pieces: list[str] = []
        self._length = 0

    @property
    def hit_stop_string(self) -> bool:
        return self._stops.stopped

    def add(self, token: int) -> Delta | None:
        self.token_ids.append(token)
        if token in self._spec.eos_token_ids:
            return self.finish("stop")
        text = self._stops.add(self._detokenizer.add(token))
        if self._stops.stopped:
            return self.finish("stop", text)
        if len(self.token_ids) == self._spec.max_tokens:
            return self.finish("length", text)
        return self._append(text)

    def finish(self, reason: FinishReason, text: str = "") -> Delta | None:
        self.finish_reason = reason
        return self._append(text + self._stops.held)

    def choice(self) -> Choice:
        return Choice(self.index, "".join(self._pieces), self.finish_reason or "error", tuple(self.token_ids))

    def _append(self, text: str) -> Delta | None:
        if not text:
            return None
        self._pieces.append(text)
        self._length += len(text)
        return Delta(self.index, self._length - len(text), text)
