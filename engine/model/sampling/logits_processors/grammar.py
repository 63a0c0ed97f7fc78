"""Constrained output: llguidance says which tokens may come next."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from torch import Tensor

from engine.core.messages import Constraint, Fault, Note
from engine.core.step import ProcessedSlot
from engine.model.sampling.logits_processors.base import LogitsProcessor, Notes, Rows
from engine.model.transfer import download, upload

_LOWEST = -1e30  # What the grammar allows stays possible, even if `min_tokens` has banned it.


class _Guide:
    """One sequence's place in its grammar. While the model thinks aloud, the grammar waits."""

    def __init__(self, matcher: LLMatcher, constraint: Constraint, ends: frozenset[int]) -> None:
        self.matcher, self._ends = matcher, ends
        self._opening, self._closing = constraint.thought_opening, constraint.thought_closing
        self.thinking = bool(self._closing) and self._opening is None
        self._recent: tuple[int, ...] = ()
        self.coming: tuple[int, Callable[[], list[int]], int] | None = None
        """The last sampled token: its position, a wait for its step's tokens, and its place in them."""

    def add(self, token: int) -> None:
        if self.thinking:
            self._recent = (*self._recent, token)[-len(self._closing) :]
            self.thinking = self._recent != self._closing
        elif token == self._opening:
            self.thinking = True
        elif token not in self._ends:
            self.matcher.consume_token(token)
        self._opening = None

    def catch_up(self, length: int) -> None:
        if self.coming and self.coming[0] < length:
            self.add(self.coming[1]()[self.coming[2]])
            self.coming = None

    def amend(self, mask: np.ndarray) -> None:
        """`mask` has a bit for each token, in bytes. It begins with all set if the model is thinking."""
        for token in self._ends if self.thinking else ():
            mask[token // 8] &= 0xFF ^ (1 << token % 8)
        if self._opening is not None:
            mask[self._opening // 8] |= 1 << self._opening % 8


class Grammar(LogitsProcessor):
    """A mask needs the last step's token. The wait for it comes after this step's forward pass was launched."""

    def __init__(self, load_tokenizer: Callable[[], Any], vocab_size: int) -> None:
        self._load_tokenizer, self._vocab_size = cache(load_tokenizer), vocab_size
        self._vocabulary = lru_cache(maxsize=4)(self._make_vocabulary)
        self._matcher = lru_cache(maxsize=64)(self._make_matcher)
        self._executor = cache(LLExecutor)
        self._guides: dict[int, _Guide] = {}

    def admit(self, seat: ProcessedSlot) -> bool:
        if not (constraint := seat.logits_options.constraint):
            return False
        matcher = self._matcher(constraint.grammar, constraint.eos_token_ids).deep_copy()
        guide = self._guides[seat.slot] = _Guide(matcher, constraint, seat.spec.eos_token_ids)
        for token in seat.tokens[len(seat.spec.prompt) :]:
            guide.add(token)
        return True

    def shape(self, logits: Tensor, rows: Rows) -> None:
        guides = [self._guides[seat.slot] for seat in rows.seats]
        for guide, length in zip(guides, rows.lengths, strict=True):
            guide.catch_up(length)
        masks = allocate_token_bitmask(len(guides), self._vocab_size)
        if bound := [(g.matcher, i) for i, g in enumerate(guides) if not (g.thinking or g.matcher.is_error())]:
            fill_next_token_bitmask_par(self._executor(), bound, masks)
        for guide, mask in zip(guides, masks.view(np.uint8), strict=True):
            guide.amend(mask)
        bits = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
        banned = (upload(masks.view(np.uint8), logits.device)[:, :, None] & bits).flatten(1) == 0
        logits[rows.index] = logits[rows.index].clamp_(min=_LOWEST).masked_fill_(banned[:, : logits.shape[1]], -np.inf)

    def observe(self, logits: Tensor, tokens: Tensor, rows: Rows) -> Notes:
        wait, faults = cache(download(tokens)), list[Note]()
        for place, (seat, length) in enumerate(zip(rows.seats, rows.lengths, strict=True)):
            guide = self._guides[seat.slot]
            guide.coming = length, wait, place
            if guide.matcher.is_error():
                cause = " ".join(guide.matcher.get_error().split())[:300]
                faults.append(Fault(seat.spec.job_id, seat.choice, f"the constraint cannot be followed: {cause}"))
        return lambda: faults

    def _make_vocabulary(self, eos_token_ids: tuple[int, ...]) -> LLTokenizer:
        tokenizer = self._load_tokenizer()
        self._vocab_size = max(self._vocab_size, len(tokenizer))
        return from_tokenizer(tokenizer, self._vocab_size, list(eos_token_ids))

    def _make_matcher(self, grammar: str, eos_token_ids: tuple[int, ...]) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self._vocabulary(eos_token_ids), grammar, log_level=0, limits=limits)
