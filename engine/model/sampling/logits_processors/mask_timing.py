"""Computes the token masks of grammars, and finds the jobs whose masks take so long that they hold up the batch.

llguidance limits the work of one mask, but an ambiguous grammar can stay just within that limit, at a quarter of a
second for each token. Masks are computed in parallel, which does not tell whose was slow. So after some slow steps, one
step computes them one by one, and a job that had a slow mask is timed from then on.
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


@dataclass
class MaskCost:
    """What the masks of one job have cost, over all its choices."""

    extra_seconds: float = 0.0
    """The processor time that they took beyond `FREE_SECONDS_PER_MASK` each."""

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

    def fill(self, requests: Sequence[MaskRequest], masks: np.ndarray) -> None:
        times_all = self._slow_seconds > _SLOW_SECONDS_BEFORE_TIMING
        if times_all:
            self._slow_seconds = 0.0
        untimed = []
        for request in requests:
            if times_all or request.cost.extra_seconds:
                _fill_timed(request, masks)
            else:
                untimed.append((request.matcher, request.row))
        if untimed:
            self._fill_in_parallel(untimed, masks)

    def _fill_in_parallel(self, matchers_and_rows: list[tuple[LLMatcher, int]], masks: np.ndarray) -> None:
        started = time.monotonic()
        fill_next_token_bitmask_par(self._thread_pool(), matchers_and_rows, masks)
        seconds = time.monotonic() - started
        if seconds > FREE_SECONDS_PER_MASK:
            self._slow_seconds += seconds


def _fill_timed(request: MaskRequest, masks: np.ndarray) -> None:
    if request.cost.is_over_limit:
        return
    started = time.thread_time()
    fill_next_token_bitmask(request.matcher, masks, request.row)
    seconds = time.thread_time() - started
    request.cost.extra_seconds += max(seconds - FREE_SECONDS_PER_MASK, 0)
