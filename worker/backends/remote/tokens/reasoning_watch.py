"""Finds where a constraint begins to apply, in a choice that may reason first."""

from engine.core.messages import Constraint
from engine.text.reasoning_splitter import ReasoningSplitter
from engine.text.tokenizer import Tokenizer


class ReasoningWatch:
    """Follows a choice's reasoning, which the server generates freely. The answer then gets a request of its own."""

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
