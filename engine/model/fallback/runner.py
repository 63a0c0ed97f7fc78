"""The general path: any causal model, over its own cache. Each slot has a state of its own."""

import inspect
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from transformers.generation.utils import ALL_CACHE_NAMES

from engine.core.loop import Drawn
from engine.core.step import Step
from engine.kernels.reference import Kernels
from engine.model.fallback.states import Stack, State
from engine.model.loading.support import rope_switch
from engine.model.paged.inputs import Tokens
from engine.model.sampling.logits_processors.base import LogitsProcessor
from engine.model.sampling.sampler import Hidden, Sampler, wanted_rows

Mode = Literal["batched", "one at a time", "uncached"]
"""How running sequences get their next token: in one pass, in a pass each, or each from its beginning."""


class FallbackRunner:
    """A prompt runs whole and alone, as in `generate`: many recurrent layers cannot go on by several tokens."""

    graph_steps = 0

    @torch.inference_mode()
    def __init__(self, model: Any, mode: Mode, slots: int, pieces: Sequence[LogitsProcessor] = ()) -> None:
        self._model, self._mode = model, mode
        self._states: dict[int, State] = {}
        self._stack: Stack | None = None
        self._sampler = Sampler(lambda logits: logits, Kernels(), slots, model.device, pieces)
        self._parameters = set(inspect.signature(model.forward).parameters)
        self._rope_switch = rope_switch(model.config)

    @torch.inference_mode()
    def forward(self, step: Step) -> Hidden:
        """The states that it gives are logits already."""
        for slot in step.released:
            self._states.pop(slot, None)
        tokens, last = Tokens.of(step), self._sampler.last_tokens.tolist()
        wanted = wanted_rows(step, tokens)
        logits: dict[int, Tensor] = {}
        going_on = {slot: last[slot] for slot in step.carried_slots}
        first = 0
        for slot, start, length in zip(step.slots, step.starts, step.lengths, strict=True):
            if start:
                going_on[slot] = step.token_ids[first]
            else:
                self._states[slot] = State(list(step.token_ids[first : first + length]))
                logits[slot] = self._begin(self._states[slot], wanted[tokens.slots[wanted] == slot] - first)
            first += length
        logits |= self._go_on(going_on)
        for row, slot in zip(step.sample_rows, step.sample_slots, strict=True):
            if slot not in logits:  # a fork
                self._states[slot] = deepcopy(self._states[tokens.slots[wanted[row]]])
        states = torch.cat([logits[slot] for slot in (*step.slots, *step.carried_slots)])
        return Hidden(states, tokens.slots[len(step.token_ids) :], tokens.positions[wanted])

    @torch.inference_mode()
    def sample(self, step: Step, hidden: Hidden) -> Callable[[], Drawn]:
        return self._sampler.sample(step, hidden)

    @torch.inference_mode()
    def state_bytes(self, length: int) -> int:
        state = State([0] * length)
        self._begin(state, np.array([length - 1]))
        return state.nbytes

    def _begin(self, state: State, rows: np.ndarray) -> Tensor:
        """Compute all the state's tokens, and return the logits of `rows`."""
        length = len(state.tokens)
        logits, state.cache = self._call([state.tokens], [range(length)], {}, keep=length - int(rows[0]))
        return logits[0, (rows - length).tolist()]

    def _go_on(self, next_tokens: dict[int, int]) -> dict[int, Tensor]:
        slots = sorted(next_tokens)
        states = [self._states[slot] for slot in slots]
        if self._stack and self._stack.states != states:
            self._stack.split()
            self._stack = None
        if self._mode == "batched" and len(states) > 1:
            self._stack = self._stack or Stack(states)
        for slot, state in zip(slots, states, strict=True):
            state.tokens.append(next_tokens[slot])
        if not self._stack:
            return {slot: self._go_on_alone(state) for slot, state in zip(slots, states, strict=True)}
        ids, positions = [state.tokens[-1:] for state in states], [[len(state.tokens) - 1] for state in states]
        logits, _ = self._call(ids, positions, self._stack.inputs(self._model.device), keep=1)
        return dict(zip(slots, logits, strict=True))

    def _go_on_alone(self, state: State) -> Tensor:
        position = len(state.tokens) - 1
        if self._mode == "uncached" or position == self._rope_switch:
            return self._begin(state, np.array([position]))
        logits, state.cache = self._call([state.tokens[-1:]], [[position]], state.cache, keep=1)
        return logits[0]

    def _call(
        self, ids: list[list[int]], positions: Sequence[Sequence[int]], more: dict[str, Any], keep: int
    ) -> tuple[Tensor, dict[str, Any]]:
        """The logits of at least the last `keep` tokens, and the cache under the model's name for it."""
        optional = {"position_ids": torch.tensor(positions, device=self._model.device), "logits_to_keep": keep}
        output = self._model(
            input_ids=torch.tensor(ids, device=self._model.device),
            use_cache=self._mode != "uncached",
            **{name: value for name, value in optional.items() if name in self._parameters},
            **more,
        )
        names = [name for name in ALL_CACHE_NAMES if self._mode != "uncached" and output.get(name) is not None]
        return output.logits, {name: output[name] for name in names[:1]}
