"""The paged path: runs the scheduler's steps over packed tokens. Nothing here waits for the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from engine.core.block_pool import blocks_for
from engine.core.loop import Drawn
from engine.core.step import Step
from engine.model.layers.kv_cache import KvCache, PagedPass
from engine.model.layers.network import Network
from engine.model.oom_backoff import OomBackoff
from engine.model.paged.graphs import Graphs
from engine.model.paged.inputs import CARRIED, InputBuffer, Tokens, integers
from engine.model.sampling.logits_processors.base import LogitsProcessor
from engine.model.sampling.sampler import Hidden, Sampler, wanted_rows
from engine.model.transfer import upload

_NO_TOKENS = Tokens(*[integers(())] * 3)


@dataclass(frozen=True, slots=True)
class Limits:
    sequences: int
    step_tokens: int
    context_tokens: int


class PagedRunner:
    @torch.inference_mode()
    def __init__(
        self,
        network: Network,
        cache: KvCache,
        limits: Limits,
        device: torch.device,
        graphs: bool,
        pieces: Sequence[LogitsProcessor] = (),
        inlet: Tensor | None = None,
    ) -> None:
        """`inlet` is room for a step's hidden states, in a stage that receives them."""
        self._inlet = inlet
        self.network, self.cache, self._device = network, cache, device
        self.has_graphs, self.graph_steps = graphs, 0
        self._sampler = Sampler(lambda hidden: network.logits(hidden), cache.kernels, limits.sequences, device, pieces)
        self._inputs = InputBuffer(
            limits.sequences, blocks_for(limits.context_tokens), limits.step_tokens, cache.kernels.needs_spans, device
        )
        self._passes = OomBackoff(limits.step_tokens)
        blank = partial(self._inputs.fill, _NO_TOKENS)
        self._graphs = Graphs(limits.step_tokens, blank, self._run_body, device) if graphs else None

    def forward(self, step: Step, received: Tensor | None = None) -> Hidden:
        tokens = Tokens.of(step)
        wanted = wanted_rows(step, tokens)
        states = self._run_step(step, tokens, wanted, received)
        return Hidden(states, tokens.slots[len(step.token_ids) :], tokens.positions[wanted])

    def relay(self, step: Step, received: Tensor | None = None) -> Tensor:
        """Every token's hidden states, for the next stage."""
        tokens = Tokens.of(step)
        return self._run_step(step, tokens, np.arange(len(tokens)), received)

    @torch.inference_mode()
    def sample(self, step: Step, hidden: Hidden) -> Callable[[], Drawn]:
        return self._sampler.sample(step, hidden)

    @torch.inference_mode()
    def _run_step(self, step: Step, tokens: Tokens, wanted: np.ndarray, received: Tensor | None) -> Tensor:
        self._copy_blocks(step.restores)
        if step.block_tables:
            self._inputs.set_block_tables(step.block_tables)
        if step.new_blocks:
            self._inputs.add_blocks(step.new_blocks)

        def run(part: slice) -> Tensor:
            if self._inlet is not None and received is not None:
                self._inlet[: part.stop - part.start] = received[part]
            rows = wanted[(wanted >= part.start) & (wanted < part.stop)] - part.start
            return self._run_pass(tokens[part]).index_select(0, upload(rows, self._device))

        states = self._passes.run(len(tokens), run)
        self.graph_steps += self.has_graphs
        self._copy_blocks(step.copies)
        return states

    def _copy_blocks(self, pairs: tuple[tuple[int, int], ...]) -> None:
        if pairs:
            self.cache.copy_blocks(*upload(np.array(pairs).T, self._device).unbind())

    def _run_pass(self, tokens: Tokens) -> Tensor:
        size = self._graphs.fit(len(tokens)) if self._graphs else len(tokens)
        self._inputs.fill(tokens, size)
        return self._graphs.replay(size) if self._graphs else self._run_body(size)

    def _run_body(self, size: int) -> Tensor:
        inputs = self._inputs.views(size)
        carried = self._sampler.last_tokens.index_select(0, inputs.token_slots)
        token_ids = torch.where(inputs.token_ids == CARRIED, carried, inputs.token_ids)
        received = None if self._inlet is None else self._inlet[:size].clone()  # Layers add to it in place.
        return self.network.hidden_states(token_ids, PagedPass(self.cache, inputs.batch, received))
