"""From a step's hidden states to its tokens, by each slot's options. Nothing here waits for the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from engine.core.loop import Drawn
from engine.core.step import Step
from engine.kernels.inputs import SamplingBatch
from engine.kernels.noise import choice_key, step_keys
from engine.kernels.reference import Kernels
from engine.model.oom_backoff import OomBackoff
from engine.model.paged.inputs import Tokens, integers
from engine.model.sampling.logits_processors.base import LogitsProcessor, Notes
from engine.model.sampling.logits_processors.chain import ProcessorChain
from engine.model.sampling.logits_processors.scores import score_prompt
from engine.model.transfer import download, upload


@dataclass(frozen=True, slots=True)
class Hidden:
    states: Tensor  # [the step's logit rows and then its carried tokens, width]
    carried_slots: np.ndarray
    positions: np.ndarray


def wanted_rows(step: Step, tokens: Tokens) -> np.ndarray:
    """The places in `tokens` whose hidden states are needed."""
    return np.concatenate([integers(step.logit_rows), np.arange(len(step.token_ids), len(tokens))])


class Sampler:
    def __init__(
        self,
        head: Callable[[Tensor], Tensor],
        kernels: Kernels,
        slots: int,
        device: torch.device,
        pieces: Sequence[LogitsProcessor] = (),
    ) -> None:
        self._head, self._kernels, self._device = head, kernels, device
        self._steerer, self._draws = ProcessorChain(pieces, slots), OomBackoff(slots)
        self._temperature, self._top_p, self._min_p = np.zeros((3, slots), np.float32)
        self._top_k, self._keys = np.zeros(slots, np.int64), np.zeros((slots, 2), np.int64)
        self.last_tokens = torch.zeros(slots, dtype=torch.int32, device=device)

    def sample(self, step: Step, hidden: Hidden) -> Callable[[], Drawn]:
        self._admit(step)
        rows = np.concatenate([integers(step.sample_rows), np.arange(len(step.logit_rows), len(hidden.positions))])
        slots = np.concatenate([integers(step.sample_slots), hidden.carried_slots])
        states, positions = hidden.states, hidden.positions[rows]
        notes = [each for scored in step.scored for each in score_prompt(self._head, states, scored)]
        if step.scored:
            kept, rows = np.unique(rows, return_inverse=True)
            states = states[upload(kept, self._device)]

        def draw(part: slice) -> Tensor:
            first, last = rows[part][[0, -1]]
            logits = self._head(states[first : last + 1])
            return self._draw(logits, rows[part] - first, slots[part], positions[part], notes)

        read: Callable[[], list[int]] = list
        if len(rows):
            tokens = self._draws.run(len(rows), draw)
            self.last_tokens[upload(slots, self._device)] = tokens.int()
            read = download(tokens)
        return lambda: (read(), [note for each in notes for note in each()])

    def _admit(self, step: Step) -> None:
        for slot, sampling, index in step.admitted:
            self._temperature[slot], self._top_p[slot] = sampling.temperature, sampling.top_p
            self._top_k[slot], self._min_p[slot] = sampling.top_k, sampling.min_p
            self._keys[slot] = choice_key(sampling.seed, index)
        self._steerer.admit(step)

    def _draw(
        self, logits: Tensor, rows: np.ndarray, slots: np.ndarray, positions: np.ndarray, notes: list[Notes]
    ) -> Tensor:
        if (steered := self._steerer.steered(slots)) is None:
            return self._choose(logits, rows, slots, positions)
        tokens = torch.empty(len(rows), dtype=torch.int64, device=self._device)
        if len(plain := np.flatnonzero(~steered)):
            tokens[upload(plain, self._device)] = self._choose(logits, rows[plain], slots[plain], positions[plain])
        own = np.flatnonzero(steered)
        tokens[upload(own, self._device)], more = self._steerer.draw(
            logits[upload(rows[own], self._device)].float(),
            slots[own],
            positions[own] + 1,
            lambda shaped: self._choose(shaped, np.arange(len(own)), slots[own], positions[own]),
        )
        notes += more
        return tokens

    def _choose(self, logits: Tensor, rows: np.ndarray, slots: np.ndarray, positions: np.ndarray) -> Tensor:
        keys = step_keys(self._keys[slots], positions)
        columns = (rows, self._temperature[slots], self._top_k[slots], self._top_p[slots], self._min_p[slots], keys)
        return self._kernels.sample(logits, SamplingBatch(*(upload(column, self._device) for column in columns)))
