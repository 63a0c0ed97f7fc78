"""The first stage, which has the scheduler. To the step loop, the whole pipeline is one runner."""

import logging
import os
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from engine.config import EngineConfig, ModelInfo
from engine.core.loop import Drawn
from engine.core.step import Step
from engine.errors import ModelError
from engine.executor.pipeline.launch import Place, start_stage
from engine.executor.pipeline.ring import SILENCE, LoadCommand, Ring, Store, open_store, stage_config
from engine.executor.pipeline.stage import BEAT_S, Part

log = logging.getLogger(__name__)

_JOINING = 10 * SILENCE


class PipelineExecutor:
    def __init__(self, config: EngineConfig) -> None:
        stage_config(config, 0)
        self.micro_batches = config.depth
        given = Place.from_torchrun(config.stages)
        cards = [name for name in (config.device or "").split(",") if name.startswith("cuda")]
        if not given and len(set(cards)) < len(cards) and not config.kv_cache_bytes:
            raise ModelError("Stages that share a GPU would each take all its memory. Give --kv-cache a size for each.")
        try:
            listener = socket.create_server((given.host, given.port) if given else ("127.0.0.1", 0))
        except OSError as error:
            raise ModelError(f"The first stage cannot listen on the port after torchrun's: {error}") from error
        place = Place(0, config.stages, *listener.getsockname())
        store = open_store(place, listener)
        store.set("in_flight", str(config.depth))
        children, self._threads = [], config.threads
        if not given:
            loopback = socket.if_indextoname(1)
            os.environ |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
            self._threads = config.threads or max(1, len(os.sched_getaffinity(0)) // config.stages)
            children = [start_stage(replace(place, rank=rank)) for rank in range(1, config.stages)]
        threading.Thread(target=_watch, args=(store.clone(), config.stages, children), daemon=True).start()
        self._ring = Ring(store, place, config.depth)
        self._part = Part(self._ring, place)

    @property
    def graph_steps(self) -> int:
        return self._part.runner.graph_steps

    def check(self, config: EngineConfig) -> None:
        self._order(config, only_check=True)

    def load(self, config: EngineConfig) -> tuple["PipelineExecutor", ModelInfo]:
        infos = self._order(config, only_check=False)
        if len({info.revision for info in infos}) > 1:
            raise ModelError(f"The stages have read different revisions of {config.weights or config.model}.")
        return self, replace(
            infos[0],
            device=",".join(info.device for info in infos),
            kernels=",".join(dict.fromkeys(info.kernels for info in infos)),
            graphs=all(info.graphs for info in infos),
            cache_blocks=min(info.cache_blocks for info in infos),
            context_tokens=min(info.context_tokens for info in infos),
            warm_up_s=max(info.warm_up_s for info in infos),
            warnings=tuple(dict.fromkeys(warning for info in infos for warning in info.warnings)),
            token_flops=sum(info.token_flops for info in infos),
            logit_flops=infos[-1].logit_flops,
            stage_weights=tuple(info.stage_weights[0] for info in infos),
        )

    def forward(self, step: Step) -> None:
        self._ring.send(step, self._part.runner.relay(step))

    def sample(self, step: Step, hidden: None) -> Callable[[], Drawn]:
        """The last stage does it, and the steps come round in order."""
        return lambda: self._ring.receive()[0]

    def _order(self, config: EngineConfig, only_check: bool) -> list[ModelInfo]:
        answers = self._part.obey(LoadCommand(replace(config, threads=self._threads), only_check))
        for answer in answers:
            if isinstance(answer, ModelError):
                raise answer
        return [answer for answer in answers if isinstance(answer, ModelInfo)]


def _watch(store: Store, stages: int, children: list[subprocess.Popen[bytes]]) -> None:
    """End this process, and so the pipeline, when a stage dies or falls silent. Its owner starts another."""
    beats, missed = dict.fromkeys(range(1, stages), 0), dict.fromkeys(range(1, stages), 0)
    while True:
        time.sleep(BEAT_S)
        for rank, before in beats.items():
            beats[rank] = store.add(f"beats/{rank}", 0)
            missed[rank] = missed[rank] + 1 if beats[rank] == before else 0
            died = (children and children[rank - 1].poll() is not None) or store.add(f"joined/{rank}", 0) > 1
            if died or missed[rank] * BEAT_S > (SILENCE if before else _JOINING).total_seconds():
                log.error("Stage %d of %d has %s.", rank + 1, stages, "ended" if died else "fallen silent")
                os._exit(1)
