"""Collects the log-probabilities that the step loop reports for a job, and gives them the form that a result has."""

from collections import defaultdict
from collections.abc import Sequence

from engine.core.messages import PROMPT, PositionLogprobs
from engine.results import Alternative, SavedScore, TokenLogprob
from engine.text.token_bytes import token_bytes_of
from engine.text.tokenizer import Tokenizer


class LogprobsCollector:
    """The log-probabilities of one job's prompt and choices."""

    def __init__(self, prompt: Sequence[int], tokenizer: Tokenizer) -> None:
        self._prompt = prompt
        self._token_text = tokenizer.verbatim.token_text
        self._token_bytes = token_bytes_of(tokenizer)
        self._scores: dict[int, dict[int, SavedScore]] = defaultdict(dict)  # by choice, and then by position

    def add(self, note: PositionLogprobs) -> None:
        self._scores[note.choice][note.position] = (note.logprob, note.top_ids, note.top_logprobs)

    def restore(self, choice: int, scores: Sequence[SavedScore]) -> None:
        """Take a choice's scores from the snapshot of a suspended job."""
        self._scores[choice] = dict(enumerate(scores, start=len(self._prompt)))

    def scores(self, choice: int, count: int) -> tuple[SavedScore, ...]:
        """The scores of a choice's first `count` tokens. The step loop may have scored more, past a stop string."""
        by_position = self._scores[choice]
        start = len(self._prompt)
        return tuple(by_position[position] for position in range(start, start + count))

    def of_choice(self, choice: int, tokens: Sequence[int]) -> tuple[TokenLogprob, ...]:
        """An entry for each of a choice's tokens."""
        return tuple(map(self._token_logprob, tokens, self.scores(choice, len(tokens))))

    def of_prompt(self) -> tuple[TokenLogprob | None, ...] | None:
        """An entry for each of the prompt's tokens, or None if the job ended before all of them were scored."""
        by_position = self._scores[PROMPT]
        if len(by_position) < len(self._prompt) - 1:
            return None
        entries: list[TokenLogprob | None] = [None]  # Nothing precedes the first token, so it has no probability.
        for position in range(1, len(self._prompt)):
            entries.append(self._token_logprob(self._prompt[position], by_position[position]))
        return tuple(entries)

    def _token_logprob(self, token: int, score: SavedScore) -> TokenLogprob:
        logprob, top_ids, top_logprobs = score
        alternatives = [
            Alternative(self._token_text(top_id), top_id, top_logprob, bytes=self._token_bytes[top_id])
            for top_id, top_logprob in zip(top_ids, top_logprobs, strict=True)
        ]
        token_bytes = self._token_bytes[token]
        return TokenLogprob(self._token_text(token), token, logprob, tuple(alternatives), bytes=token_bytes)
