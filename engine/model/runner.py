"""Runs the scheduler's steps on the device. Nothing here waits for the device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from engine.core.block_pool import blocks_for
from engine.core.step import Step
from engine.model.cache import KvCache, PagedPass
from engine.model.graphs import Graphs
from engine.model.inputs import CARRIED, InputBuffer, Tokens, integers
from engine.model.network import Network
from engine.model.sampler import Sampler
from engine.model.shrinking import Shrinking
from engine.model.transfer import download, upload

_NO_TOKENS = Tokens(*[integers(())] * 3)


@dataclass(frozen=True, slots=True)
class Limits:
    sequences: int
    step_tokens: int
    context_tokens: int


@dataclass(frozen=True, slots=True)
class Hidden:
    states: Tensor  # [the step's logit rows and then its carried tokens, width]
    carried_slots: np.ndarray
    positions: np.ndarray


class Runner:
    @torch.inference_mode()
    def __init__(self, network: Network, cache: KvCache, limits: Limits, device: torch.device, graphs: bool) -> None:
        self.network, self.cache, self._device = network, cache, device
        self.graph_steps = 0
        self._sampler = Sampler(cache.kernels, limits.sequences, device)
        self._last_tokens = torch.zeros(limits.sequences, dtype=torch.int32, device=device)
        self._inputs = InputBuffer(
            limits.sequences, blocks_for(limits.context_tokens), limits.step_tokens, cache.kernels.needs_spans, device
        )
        self._passes, self._draws = Shrinking(limits.step_tokens), Shrinking(limits.sequences)
        blank = partial(self._inputs.fill, _NO_TOKENS)
        self._graphs = Graphs(limits.step_tokens, blank, self._run_body, device) if graphs else None

    @torch.inference_mode()
    def forward(self, step: Step) -> Hidden:
        self._sampler.admit(step.admitted)
        if step.new_blocks:
            self._inputs.add_blocks(step.new_blocks)
        tokens = Tokens.of(step)
        wanted = np.concatenate([integers(step.logit_rows), np.arange(len(step.token_ids), len(tokens))])

        def run(part: slice) -> Tensor:
            rows = wanted[(wanted >= part.start) & (wanted < part.stop)] - part.start
            return self._run_pass(tokens[part]).index_select(0, upload(rows, self._device))

        states = self._passes.run(len(tokens), run)
        self.graph_steps += self._graphs is not None
        if step.copies:
            self.cache.copy_blocks(*upload(np.array(step.copies).T, self._device).unbind())
        return Hidden(states, tokens.slots[len(step.token_ids) :], tokens.positions[wanted])

    @torch.inference_mode()
    def sample(self, step: Step, hidden: Hidden) -> Callable[[], list[int]]:
        rows = np.concatenate([integers(step.sample_rows), np.arange(len(step.logit_rows), len(hidden.positions))])
        slots = np.concatenate([integers(step.sample_slots), hidden.carried_slots])
        if not len(rows):
            return list

        def draw(part: slice) -> Tensor:
            first, last = rows[part][[0, -1]]
            logits = self.network.logits(hidden.states[first : last + 1])
            return self._sampler.sample(logits, rows[part] - first, slots[part], hidden.positions[rows[part]])

        tokens = self._draws.run(len(rows), draw)
        self._last_tokens[upload(slots, self._device)] = tokens.int()
        return download(tokens)

    def _run_pass(self, tokens: Tokens) -> Tensor:
        size = self._graphs.fit(len(tokens)) if self._graphs else len(tokens)
        self._inputs.fill(tokens, size)
        return self._graphs.replay(size) if self._graphs else self._run_body(size)

    def _run_body(self, size: int) -> Tensor:
        inputs = self._inputs.views(size)
        carried = self._last_tokens.index_select(0, inputs.token_slots)
        token_ids = torch.where(inputs.token_ids == CARRIED, carried, inputs.token_ids)
        return self.network.hidden_states(token_ids, PagedPass(self.cache, inputs.batch))
