"""Runs the scheduler's steps on the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.core.block_pool import blocks_for
from engine.core.step import CARRIED, Step
from engine.model.cache import KvCache, PagedPass, locate
from engine.model.sampler import Sampler


@dataclass(frozen=True, slots=True)
class Logits:
    values: Tensor  # [the step's logit rows, vocabulary]
    positions: Tensor  # of the tokens that they follow


class Runner:
    def __init__(self, model: Any, cache: KvCache, slots: int, context_tokens: int, device: torch.device) -> None:
        self._model = model
        self._cache = cache
        self._device = device
        self._sampler = Sampler(cache.kernels, slots, device)
        self._block_table = torch.zeros(slots, blocks_for(context_tokens), dtype=torch.int32, device=device)
        self._last_tokens = torch.zeros(slots, dtype=torch.int32, device=device)

    @torch.inference_mode()
    def forward(self, step: Step) -> Logits:
        if step.admitted:
            self._sampler.admit(step.admitted)
        if step.new_blocks:
            owners, places, blocks = self._upload(step.new_blocks).T
            self._block_table[owners, places] = blocks

        lengths = np.array(step.lengths)
        first_rows = lengths.cumsum() - lengths
        positions = self._upload(np.repeat(step.starts - first_rows, lengths) + np.arange(len(step.token_ids)))
        tokens = self._upload(step.token_ids)
        carried = self._last_tokens[self._upload(np.repeat(step.slots, lengths))]
        batch = locate(positions, self._upload(step.slots), self._upload(lengths), self._block_table)
        logit_rows = self._upload(step.logit_rows).long()
        output = self._model(
            input_ids=torch.where(tokens == CARRIED, carried, tokens).long()[None],
            position_ids=positions.long()[None],
            use_cache=False,
            logits_to_keep=logit_rows,
            paged=PagedPass(self._cache, batch),
        )
        if step.copies:
            self._cache.copy_blocks(*self._upload(step.copies).T)
        return Logits(output.logits[0], positions[logit_rows])

    @torch.inference_mode()
    def sample(self, step: Step, logits: Logits) -> Callable[[], list[int]]:
        rows, slots = self._upload(step.sample_rows).long(), self._upload(step.sample_slots)
        tokens = self._sampler.sample(logits.values, rows, slots, logits.positions[rows])
        self._last_tokens[slots] = tokens.int()
        return tokens.tolist

    def _upload(self, values: Sequence[Any] | np.ndarray) -> Tensor:
        return torch.from_numpy(np.array(values, np.int32)).to(self._device)
