"""The executor for a model that is split into pipeline stages. It runs in the first stage, beside the scheduler."""

import os
import socket
import subprocess
from collections.abc import Callable
from dataclasses import replace

from engine.config import EngineConfig, ModelInfo
from engine.core.loop import StepOutput
from engine.core.step import Step
from engine.errors import ModelError
from engine.executor.parallel_config import ParallelConfig
from engine.executor.pipeline.devices import check_shared_gpus, config_for_stage
from engine.executor.pipeline.heartbeats import watch_stages
from engine.executor.pipeline.launch import Rendezvous, start_stage
from engine.executor.pipeline.ring import MAX_IN_FLIGHT_KEY, LoadCommand, Ring, open_store
from engine.executor.pipeline.stage import StageWorker

_ANY_LOOPBACK_PORT = ("127.0.0.1", 0)
_LOOPBACK_INTERFACE_INDEX = 1


class PipelineExecutor:
    """Starts the later stages, unless torchrun has. It is also the `StepRunner` that stands for the whole pipeline."""

    def __init__(self, config: EngineConfig, parallel: ParallelConfig) -> None:
        self.max_in_flight = parallel.max_in_flight
        self.micro_batches = parallel.max_in_flight
        config_for_stage(config, rank=0)  # Refuse a wrong list of devices before any process is started.
        torchrun = Rendezvous.from_torchrun(parallel.stages)
        if torchrun:
            listener = _listen((torchrun.host, torchrun.port))
        else:
            check_shared_gpus(config)
            listener = _listen(_ANY_LOOPBACK_PORT)
        host, port = listener.getsockname()
        rendezvous = Rendezvous(rank=0, stages=parallel.stages, host=host, port=port)
        store = open_store(rendezvous, listener)
        store.set(MAX_IN_FLIGHT_KEY, str(parallel.max_in_flight))

        self._threads = config.threads
        processes = {}
        if not torchrun:
            cores_per_stage = max(1, len(os.sched_getaffinity(0)) // parallel.stages)
            self._threads = config.threads or cores_per_stage
            processes = _start_local_stages(rendezvous)
        watch_stages(store, parallel.stages, processes)
        self._ring = Ring(store, rendezvous, parallel.max_in_flight)
        self._first_stage = StageWorker(self._ring, rendezvous)

    @property
    def graph_steps(self) -> int:
        return self._first_stage.runner.graph_steps

    def check(self, config: EngineConfig) -> None:
        self._load_in_every_stage(config, only_check=True)

    def load(self, config: EngineConfig) -> tuple["PipelineExecutor", ModelInfo]:
        infos = self._load_in_every_stage(config, only_check=False)
        if len({info.revision for info in infos}) > 1:
            raise ModelError(
                f"The stages have read different revisions of {config.weights or config.model}."
                " Give every machine the same files, or name one revision with --revision."
            )
        return self, _combine(infos)

    def forward(self, step: Step) -> None:
        """Run the first stage's layers, and send the step on to the next stage."""
        hidden_states = self._first_stage.runner.forward_all_states(step)
        self._ring.send(step, hidden_states)

    def sample(self, step: Step, hidden: None) -> Callable[[], StepOutput]:
        """The last stage samples by itself, and its tokens arrive in the order in which the steps were sent."""
        return self._receive_tokens

    def _receive_tokens(self) -> StepOutput:
        tokens_and_notes: StepOutput = self._ring.receive().message
        return tokens_and_notes

    def _load_in_every_stage(self, config: EngineConfig, only_check: bool) -> list[ModelInfo]:
        """Raises the first error that any stage had."""
        command = LoadCommand(replace(config, threads=self._threads), only_check)
        answers = self._first_stage.load(command)
        for answer in answers:
            if isinstance(answer, ModelError):
                raise answer
        return [answer for answer in answers if isinstance(answer, ModelInfo)]


def _listen(address: tuple[str, int]) -> socket.socket:
    try:
        return socket.create_server(address)
    except OSError as error:
        raise ModelError(
            f"The first stage cannot listen on the port after torchrun's: {error}."
            " Check that --master-addr is an address of this machine, or choose another --master-port."
        ) from error


def _start_local_stages(first: Rendezvous) -> dict[int, subprocess.Popen[bytes]]:
    """Start the later stages on this machine, talking over loopback only. Returns their processes by rank."""
    loopback = socket.if_indextoname(_LOOPBACK_INTERFACE_INDEX)
    os.environ["GLOO_SOCKET_IFNAME"] = loopback
    os.environ["NCCL_SOCKET_IFNAME"] = loopback
    return {rank: start_stage(replace(first, rank=rank)) for rank in range(1, first.stages)}


def _combine(infos: list[ModelInfo]) -> ModelInfo:
    """Describe the whole pipeline, given the description of each stage."""
    kernels = [info.kernels for info in infos]
    warnings: list[str] = []
    stage_weights: list[int] = []
    for info in infos:
        warnings += info.warnings
        stage_weights += info.stage_weights
    return replace(
        infos[0],
        device=",".join(info.device for info in infos),
        kernels=",".join(_without_repeats(kernels)),
        graphs=all(info.graphs for info in infos),
        cache_blocks=min(info.cache_blocks for info in infos),
        context_tokens=min(info.context_tokens for info in infos),
        warm_up_s=max(info.warm_up_s for info in infos),
        warnings=_without_repeats(warnings),
        token_flops=sum(info.token_flops for info in infos),
        logit_flops=infos[-1].logit_flops,
        stage_weights=tuple(stage_weights),
    )


def _without_repeats(texts: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))
