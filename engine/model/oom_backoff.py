"""Surviving a lack of memory by doing a step in pieces."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

log = logging.getLogger(__name__)

_STEPS_BEFORE_GROWING = 500


class OomBackoff:
    """Halves the pieces whenever one runs out of memory, and doubles them again after a quiet spell."""

    def __init__(self, most: int) -> None:
        self._most = self._limit = most
        self._quiet_steps = 0

    def run(self, count: int, work: Callable[[slice], Tensor]) -> Tensor:
        """Join the results of `work` over `count` items, in order. It must be safe to repeat."""
        results, start = [], 0
        while start < count:
            end = min(count, start + self._limit)
            try:
                results.append(work(slice(start, end)))
                start = end
                continue
            except torch.OutOfMemoryError:
                if end - start == 1:
                    raise
            # Out here the failed attempt's tensors are free.
            torch.cuda.empty_cache()
            self._limit, self._quiet_steps = (end - start + 1) // 2, 0
            log.warning("Out of memory. Steps now run in pieces of %d.", self._limit)
        self._quiet_steps += 1
        if self._quiet_steps % _STEPS_BEFORE_GROWING == 0:
            self._limit = min(self._most, 2 * self._limit)
        return results[0] if len(results) == 1 else torch.cat(results)
