"""One pipeline stage: it loads its layers, and runs each step through them. Every later stage runs this as its main."""

import gc
import os
import sys
from typing import cast

import torch
from torch import Tensor, distributed

from engine.config import ModelInfo
from engine.core.step import Step
from engine.errors import ModelError
from engine.executor.pipeline.devices import config_for_stage
from engine.executor.pipeline.heartbeats import join_pipeline
from engine.executor.pipeline.launch import EXIT_NO_FIRST_STAGE, Rendezvous
from engine.executor.pipeline.ring import MAX_IN_FLIGHT_KEY, LoadCommand, Ring, open_store
from engine.model.loading.loader import check_weights, load_runner
from engine.model.paged.runner import PagedRunner

LoadAnswer = ModelInfo | ModelError | None
"""A stage's answer to a `LoadCommand`. None means that the weights were only checked, and passed."""


class StageWorker:
    """Holds the layers of one stage."""

    runner: PagedRunner

    def __init__(self, ring: Ring, rendezvous: Rendezvous) -> None:
        self._ring = ring
        self._rendezvous = rendezvous

    def load(self, command: LoadCommand) -> list[LoadAnswer]:
        """Pass the command on to the next stage, carry it out, and return every stage's answer."""
        if not self._rendezvous.is_last_stage:
            self._ring.send(command)
        answer: LoadAnswer
        try:
            answer = self._load_own_layers(command)
        except ModelError as error:
            answer = error
        answers = self._ring.all_gather(answer)
        if all(isinstance(each, ModelInfo) and each.device.startswith("cuda") for each in answers):
            self._use_nccl_unless_gpus_are_shared()
        return answers

    def serve_forever(self) -> None:
        """In a later stage: handle what the previous stage sends. The last stage samples, and sends the tokens."""
        while True:
            message, hidden_states = self._ring.receive()
            if isinstance(message, LoadCommand):
                self.load(message)
            elif self._rendezvous.is_last_stage:
                self._sample(message, hidden_states)
            else:
                self._ring.send(message, self.runner.forward_all_states(message, hidden_states))

    def _sample(self, step: Step, hidden_states: Tensor | None) -> None:
        hidden = self.runner.forward(step, hidden_states)
        wait_for_tokens = self.runner.sample(step, hidden)
        self._ring.send(wait_for_tokens())

    def _load_own_layers(self, command: LoadCommand) -> ModelInfo | None:
        config = config_for_stage(command.config, self._rendezvous.rank)
        if command.only_check:
            check_weights(config)
            return None
        if hasattr(self, "runner"):
            del self.runner
        gc.unfreeze()  # Otherwise the old weights could not be collected.
        runner, info = load_runner(config)
        self.runner = cast("PagedRunner", runner)
        gc.freeze()
        return info

    def _use_nccl_unless_gpus_are_shared(self) -> None:
        """NCCL refuses two ranks on one GPU."""
        own_gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        gpu_ids = self._ring.all_gather(str(own_gpu.uuid))
        if len(set(gpu_ids)) == len(gpu_ids):
            self._ring.use_nccl()


def main() -> None:
    """Join the pipeline that the command line names, and serve it until it stops."""
    rank, stages, host, port = sys.argv[1:]
    rendezvous = Rendezvous(int(rank), int(stages), host, int(port))
    try:
        store = open_store(rendezvous)
    except distributed.DistError:
        sys.exit(EXIT_NO_FIRST_STAGE)
    if not join_pipeline(store, rendezvous.rank):
        sys.exit(1)
    try:
        ring = Ring(store, rendezvous, max_in_flight=int(store.get(MAX_IN_FLIGHT_KEY)))
        StageWorker(ring, rendezvous).serve_forever()
    except RuntimeError as error:
        if "gloo" not in str(error):
            raise
        os._exit(1)  # A neighbour has ended. The first stage reports that, so no traceback is needed here.


if __name__ == "__main__":
    main()
