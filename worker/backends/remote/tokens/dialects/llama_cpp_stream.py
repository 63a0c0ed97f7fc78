"""Reads llama.cpp's stream, which has no event for a token that ends inside a character.

The next event has the whole text, and counts the missing tokens. Mostly only one sequence of tokens fits both. If not,
the same request is made again without streaming, because only that answer lists every token.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

from engine.results import SavedScore
from engine.text.detokenizer import INCOMPLETE
from engine.text.token_bytes import token_bytes_of
from engine.text.tokenizer import Tokenizer
from worker.backends.remote.job_options import unsupported_option
from worker.backends.remote.tokens.dialects import base
from worker.backends.remote.tokens.segment import Segment, Update

NAME = "llama.cpp"
_MAX_INFERRED_TOKENS = 12  # The search for them may take exponential time.


class PartialCharacters:
    """The tokens of a vocabulary that begin or end inside a character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        token_bytes = token_bytes_of(tokenizer)
        self._tokens_by_bytes: dict[bytes, list[int]] = defaultdict(list)
        for token in range(len(tokenizer.pretrained)):
            if INCOMPLETE in tokenizer.verbatim.decode([token]):
                self._tokens_by_bytes[bytes(token_bytes[token] or ())].append(token)

    def infer(self, text: str, count: int, last_token: int) -> tuple[int, ...] | None:
        """The `count` tokens that spell `text` and meet only inside characters, if just one sequence does."""
        if INCOMPLETE in text or count > _MAX_INFERRED_TOKENS:
            return None  # The server has replaced invalid bytes, so they are not known.
        fitting = (tokens for tokens in self._spellings(text.encode(), count) if tokens[-1] == last_token)
        found = list(islice(fitting, 2))
        if len(found) != 1:
            return None
        return found[0]

    def _spellings(self, text: bytes, count: int) -> Iterator[tuple[int, ...]]:
        if count == 1:
            yield from ((token,) for token in self._tokens_by_bytes.get(text, ()))
            return
        for cut in range(1, len(text)):
            is_inside_character = text[cut] & 0xC0 == 0x80
            if not is_inside_character:
                continue
            for token in self._tokens_by_bytes.get(text[:cut], ()):
                yield from ((token, *rest) for rest in self._spellings(text[cut:], count - 1))


class LlamaCppReader:
    """Reads the events of all of a request's choices, or the one answer of a request that is not streamed."""

    def __init__(
        self, segment: Segment, token_limit: int, eog_tokens: frozenset[int], partial_characters: PartialCharacters
    ) -> None:
        self._segment = segment
        self._token_limit = token_limit
        self._eog_tokens = eog_tokens
        self._partial_characters = partial_characters
        self._top_count = segment.spec.logits.top_logprobs
        self._token_counts = [0] * segment.choice_count

    def read(self, event: dict[str, Any]) -> Update:
        place = event.get("index", 0)
        base.check_prompt_length(NAME, event["tokens_evaluated"], self._segment)
        if "prompt_progress" in event:  # Its `tokens` are a placeholder.
            return Update(cached_tokens=event["prompt_progress"]["cache"], place=place)
        tokens = event["tokens"]
        total = event["tokens_predicted"]
        new_count = total - self._token_counts[place]
        self._token_counts[place] = total
        if new_count < len(tokens) or (new_count > len(tokens) and not self._segment.is_streamed):
            raise base.miscounted(NAME)
        if new_count > len(tokens) and self._top_count is not None:
            advice = "it gives none for a token that ends inside a character, so use another engine for this job"
            error = unsupported_option("logprobs", f"{NAME} for this answer", advice)
            return Update(is_last=event["stop"], place=place, error=error)
        if new_count > len(tokens):
            tokens = tokens and self._partial_characters.infer(event["content"], new_count, tokens[-1])
            if not tokens:
                return Update(is_last=event["stop"], place=place, replay_tokens=total)
        # The event that says so follows the last token's. Knowing it now keeps the connection from being closed.
        is_last = event["stop"] or total == self._token_limit or tokens[-1] in self._eog_tokens
        return Update(tokens, is_last, self._scores(event), place=place)

    def _scores(self, event: dict[str, Any]) -> list[SavedScore]:
        if self._top_count is None:
            return []
        scores = []
        for entry in event.get("completion_probabilities", ()):
            alternatives = [(top["id"], top["logprob"]) for top in entry["top_logprobs"]]
            scores.append(base.score_of(entry["logprob"], alternatives, self._top_count))
        return scores
