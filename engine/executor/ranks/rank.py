"""One rank: it loads its part of the model, and runs each step through it.

Rank 0 sends each step to the other shards of the first stage. Each shard sends it on, with its own copy of the hidden
states, to the same shard of the next stage. The first shard of the last stage sends the tokens to rank 0.
"""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from engine.config import EngineConfig, ModelInfo
from engine.core.step import Step
from engine.errors import ModelError
from engine.executor.ranks.devices import config_for_rank
from engine.executor.ranks.links import Links
from engine.executor.ranks.shard_group import RankShardGroup
from engine.executor.ranks.store import Store, read_setup
from engine.model.loading.device import choose_device
from engine.model.loading.loader import check_weights, load_runner
from engine.model.paged.runner import PagedRunner


@dataclass(frozen=True, slots=True)
class Call:
    """Tells every rank to call one of `Rank`'s methods, between two steps."""

    method: Callable[..., Any]
    arguments: tuple[Any, ...]
    may_be_refused: bool = True
    """Whether the engine can go on after the method has raised ModelError. Such a method never waits for a rank."""


class Rank:
    """Holds one shard of one stage."""

    runner: PagedRunner

    def __init__(self, store: Store, rank: int) -> None:
        self._store = store
        self._setup = read_setup(store)
        self._rank = rank
        parallel = self._setup.parallel
        self.links = Links(store, rank, parallel)
        self._source = max(0, rank - parallel.shards)
        self._other_first_shards = range(1, parallel.shards if rank == 0 else 1)
        self._is_in_last_stage = rank in parallel.ranks_of_stage(parallel.stages - 1)
        self._next_stage = [] if self._is_in_last_stage else [rank + parallel.shards]
        self._sends_tokens = rank == parallel.ranks - parallel.shards
        self._has_device = False
        self._shard_group: RankShardGroup | None = None

    def call(self, call: Call) -> list[Any]:
        """Pass the call on, carry it out, and return what each rank's method returned or was refused with."""
        self.links.send([*self._other_first_shards, *self._next_stage], call)
        try:
            answer = call.method(self, *call.arguments)
        except ModelError as error:
            if not call.may_be_refused:
                raise
            answer = error
        return self.links.all_gather(answer)

    def check(self, config: EngineConfig) -> None:
        check_weights(config_for_rank(config, self._rank))

    def load(self, config: EngineConfig) -> ModelInfo:
        config = config_for_rank(config, self._rank)
        if not self._has_device:
            self._connect_device(config)
        if hasattr(self, "runner"):
            del self.runner
            gc.unfreeze()  # Otherwise the old weights could not be collected.
        runner, info = load_runner(config, self._shard_group)
        self.runner = cast("PagedRunner", runner)
        gc.freeze()
        return info

    def call_with_runner(self, function: Callable[[PagedRunner], None]) -> None:
        function(self.runner)

    def share(self, step: Step) -> None:
        """In rank 0: send a step to the other shards of the first stage."""
        self.links.send(self._other_first_shards, step)

    def run_and_pass_on(self, step: Step, hidden_states: Tensor | None) -> None:
        self.links.send(self._next_stage, step, self.runner.forward_all_states(step, hidden_states))

    def serve_forever(self) -> None:
        """In a rank other than 0: handle whatever arrives."""
        while True:
            message, hidden_states = self.links.receive(self._source)
            if isinstance(message, Call):
                self.call(message)
            elif self._is_in_last_stage:
                self._run_and_sample(message, hidden_states)
            else:
                self.run_and_pass_on(message, hidden_states)

    def _run_and_sample(self, step: Step, hidden_states: Tensor | None) -> None:
        hidden = self.runner.forward(step, hidden_states)
        wait_for_tokens = self.runner.sample(step, hidden)
        if self._sends_tokens:
            self.links.send([0], wait_for_tokens())

    def _connect_device(self, config: EngineConfig) -> None:
        """Choose how tensors travel. NCCL refuses two ranks on one GPU."""
        device, _warnings = choose_device(config)
        own_gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
        gpus = self.links.all_gather(own_gpu)
        has_own_gpu = None not in gpus and len(set(gpus)) == len(gpus)
        if has_own_gpu and config.stages > 1:
            self.links.use_nccl()
        if config.tensor_parallel > 1:
            self._shard_group = RankShardGroup(self._store, self._setup, self._rank, device, has_own_gpu)
        self._has_device = True
