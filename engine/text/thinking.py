"""A thinking model's reasoning, set apart from its answer."""

from collections.abc import Sequence

from engine.text.detokenizer import Detokenizer, Vocabulary

MARKERS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel|>analysis<|message|>": "<|end|><|start|>assistant<|channel|>final<|message|>",
}
_PROMPT_TOKENS_READ = 40


def opened_by(prompt: Sequence[int], verbatim: Vocabulary) -> str | None:
    """The marker with which the prompt ends, if its template begins the reasoning for the model."""
    ending = verbatim.decode(list(prompt[-_PROMPT_TOKENS_READ:])).rstrip()
    return next((opening for opening in MARKERS if ending.endswith(opening)), None)


class Thinking:
    """Stands in for a detokenizer, and gives out only the answer. Reasoning can only come first."""

    def __init__(self, answer: Detokenizer, verbatim: Vocabulary, prompt: Sequence[int]) -> None:
        self._answer, self._verbatim = answer, Detokenizer(verbatim, prompt)  # A marker may be a special token.
        self._closing = MARKERS.get(opened_by(prompt, verbatim) or "")
        self._thought = ""
        self._answering = self._after_thought = False
        self.held = ""
        """The answer so far, while it may yet turn out to be an opening marker."""

    @property
    def reasoning(self) -> str:
        return self._thought.strip() if self._closing else ""

    def add(self, token: int) -> str:
        text = self._answer.add(token)
        if not self._answering:
            text = self._think(self._verbatim.add(token), text)
        if self._after_thought:
            text = text.lstrip()
            self._after_thought = not text
        return text

    def _think(self, verbatim: str, text: str) -> str:
        self._thought += verbatim
        if not self._closing:
            self.held += text
            beginning = self._thought.lstrip()
            if opening := next((marker for marker in MARKERS if beginning.startswith(marker)), None):
                self._closing, self._thought, self.held = MARKERS[opening], beginning.removeprefix(opening), ""
            elif not any(marker.startswith(beginning) for marker in MARKERS):
                self._answering, text, self.held = True, self.held, ""
                return text
        if self._closing and self._closing in self._thought[-len(self._closing) - len(verbatim) :]:
            self._answering = self._after_thought = True
            self._thought, _, text = self._thought.partition(self._closing)
            return text
        return ""
