"""A job's log-probabilities, from the step loop's notes to its result."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from engine.core.messages import PROMPT, Scores
from engine.results import Alternative, SavedScore, TokenLogprob
from engine.text.detokenizer import Vocabulary


class LogprobsCollector:
    def __init__(
        self, prompt: Sequence[int], verbatim: Vocabulary, saved: Iterable[tuple[int, Sequence[SavedScore]]]
    ) -> None:
        self._prompt, self._spell = prompt, verbatim.spell
        self._scores: dict[int, dict[int, SavedScore]] = defaultdict(dict)  # by choice and position
        for choice, scores in saved:
            self._scores[choice] = dict(enumerate(scores, len(prompt)))

    def add(self, note: Scores) -> None:
        self._scores[note.choice][note.position] = note.logprob, note.top_ids, note.top_logprobs

    def saved(self, choice: int, count: int) -> tuple[SavedScore, ...]:
        """Those of the choice's first tokens. The loop may have scored more."""
        return tuple(self._scores[choice][len(self._prompt) + place] for place in range(count))

    def of_choice(self, choice: int, tokens: Sequence[int]) -> tuple[TokenLogprob, ...]:
        return tuple(map(self._entry, tokens, self.saved(choice, len(tokens))))

    def of_prompt(self) -> tuple[TokenLogprob | None, ...] | None:
        """Nothing precedes the first token, so it has none. A job that ended too soon has none at all."""
        scores = self._scores[PROMPT]
        if len(scores) < len(self._prompt) - 1:
            return None
        return None, *(self._entry(self._prompt[place], scores[place]) for place in range(1, len(self._prompt)))

    def _entry(self, token: int, score: SavedScore) -> TokenLogprob:
        logprob, top_ids, top_logprobs = score
        top = tuple(map(Alternative, map(self._spell, top_ids), top_ids, top_logprobs))
        return TokenLogprob(self._spell(token), token, logprob, top)
