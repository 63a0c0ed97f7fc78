"""The worker's part in a constraint that a server enforces: where it begins, and whether the answer has kept to it."""

import json
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from engine.core.messages import Constraint
from engine.text.reasoning_splitter import ReasoningSplitter
from engine.text.tokenizer import Tokenizer


class ReasoningWatch:
    """Finds the end of a choice's reasoning. The server generates that freely, and then the answer in a new request."""

    def __init__(self, constraint: Constraint, tokenizer: Tokenizer) -> None:
        assert constraint.reasoning_closing, "A constraint without it applies from the first token."
        self._splitter = ReasoningSplitter(constraint.reasoning_closing, is_constrained=True)
        self._opening = constraint.reasoning_opening
        self._token_text = tokenizer.verbatim.token_text
        self.answer_text = ""
        """What the token that closed the reasoning has of the answer. No constraint has applied to that."""

    def is_skipped_by(self, first_token: int) -> bool:
        """Whether a choice that begins with this token has no reasoning, so that it needed the constraint already."""
        return self._opening is not None and first_token != self._opening

    def is_closed_by(self, token: int) -> bool:
        """Take the next token, and return whether the answer follows it."""
        self.answer_text = self._splitter.add(self._token_text(token))
        return self._splitter.in_answer


class AnswerChecker:
    """Checks finished answers, because a server may be set up to apply a constraint late, or not at all."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = lru_cache(maxsize=4)(self._make_vocabulary)
        self._initial_matcher = lru_cache(maxsize=64)(self._make_matcher)

    def follows(self, answer: list[int], constraint: Constraint, is_json: bool) -> bool:
        """Whether the tokens are a whole answer.

        Of JSON only the syntax is checked, since each server has its own white space, escapes and order of keys.
        """
        if is_json:
            return _is_json(self._tokenizer.verbatim.decode(answer))
        matcher = self._initial_matcher(constraint.grammar, constraint.eos_token_ids).deep_copy()
        return matcher.consume_tokens(answer) and matcher.is_accepting()

    def _make_vocabulary(self, eos_token_ids: tuple[int, ...]) -> LLTokenizer:
        from llguidance.hf import from_tokenizer  # This imports transformers, which must not come before its time.

        pretrained = self._tokenizer.pretrained
        size = max(len(pretrained), max(eos_token_ids) + 1)
        return from_tokenizer(pretrained, size, list(eos_token_ids), slices=[])

    def _make_matcher(self, grammar: str, eos_token_ids: tuple[int, ...]) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self._vocabulary(eos_token_ids), grammar, log_level=0, limits=limits)


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=str)  # Python refuses to convert a very long integer.
    except (ValueError, RecursionError):
        return False
    return True
