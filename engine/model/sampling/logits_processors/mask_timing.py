"""Computes the token masks of grammars, and finds the jobs whose masks take so long that they hold up the batch.

llguidance limits the work of one mask, but an ambiguous grammar can stay just within that limit, at a quarter of a
second for each token. Masks are computed in parallel, which does not tell whose was slow. So after some slow steps,
they are briefly computed one by one, and a job that had a slow mask is timed until quick masks have made up for it.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par

FREE_SECONDS_PER_MASK = 0.025
MAX_EXTRA_SECONDS = 2.0
_SLOW_SECONDS_BEFORE_TIMING = 0.25
_SLOW_SECONDS_PER_SECOND_OF_TIMING = 10  # A large batch is slow without any slow mask, and slower still one by one.


@dataclass
class MaskCost:
    """What the masks of one job have cost, over all its choices."""

    extra_seconds: float = 0.0
    """The processor time that they took beyond `FREE_SECONDS_PER_MASK` each, less what quicker ones saved since."""

    @property
    def is_over_limit(self) -> bool:
        return self.extra_seconds > MAX_EXTRA_SECONDS


class MaskRequest(NamedTuple):
    matcher: LLMatcher
    row: int
    cost: MaskCost


class MaskFiller:
    """Fills rows of a token bitmask. It skips the rows of a job that is over the limit, which must then be failed."""

    def __init__(self) -> None:
        self._thread_pool = cache(LLExecutor)
        self._slow_seconds = 0.0
        self._slow_seconds_to_ignore = 0.0
        self._quick_seconds = 0.0

    def fill(self, requests: Sequence[MaskRequest], masks: np.ndarray) -> None:
        if self._slow_seconds > max(_SLOW_SECONDS_BEFORE_TIMING, self._slow_seconds_to_ignore):
            self._time_all(requests, masks)
            return
        untimed = []
        for request in requests:
            if request.cost.extra_seconds:
                _fill_timed(request, masks)
            else:
                untimed.append((request.matcher, request.row))
        if untimed:
            self._fill_in_parallel(untimed, masks)

    def _time_all(self, requests: Sequence[MaskRequest], masks: np.ndarray) -> None:
        """The slow masks need not come at every step, so this goes on until it has seen one, or many quick ones."""
        seconds = [_fill_timed(request, masks) for request in requests]
        self._quick_seconds += sum(each for each in seconds if each <= FREE_SECONDS_PER_MASK)
        if max(self._quick_seconds, *seconds, 0) > FREE_SECONDS_PER_MASK:
            self._slow_seconds_to_ignore = self._quick_seconds * _SLOW_SECONDS_PER_SECOND_OF_TIMING
            self._slow_seconds = self._quick_seconds = 0.0

    def _fill_in_parallel(self, matchers_and_rows: list[tuple[LLMatcher, int]], masks: np.ndarray) -> None:
        started = time.monotonic()
        fill_next_token_bitmask_par(self._thread_pool(), matchers_and_rows, masks)
        seconds = time.monotonic() - started
        if seconds > FREE_SECONDS_PER_MASK:
            self._slow_seconds += seconds


def _fill_timed(request: MaskRequest, masks: np.ndarray) -> float:
    """Return the processor time that the mask took."""
    if request.cost.is_over_limit:
        return 0.0
    started = time.thread_time()
    fill_next_token_bitmask(request.matcher, masks, request.row)
    seconds = time.thread_time() - started
    request.cost.extra_seconds = max(request.cost.extra_seconds + seconds - FREE_SECONDS_PER_MASK, 0.0)
    return seconds
