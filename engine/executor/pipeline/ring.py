"""The stages' links. Each sends to the next, and the last to the first. Messages are pickles, so it needs trust."""

import os
import pickle
import socket
from collections import deque
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from engine.config import EngineConfig
from engine.errors import ModelError
from engine.executor.pipeline.launch import Place
from engine.gpus import find_gpus

Store = Any
"""torch's shared dictionary, whose stubs are incomplete."""
SILENCE = timedelta(seconds=60)
_FOREVER = timedelta(days=365)  # A stage waits for as long as the fleet is idle. Heartbeats tell if it waits in vain.


@dataclass(frozen=True, slots=True)
class LoadCommand:
    """To load the weights that `config` names, or only to check them."""

    config: EngineConfig
    only_check: bool


def open_store(place: Place, listener: socket.socket | None = None) -> Store:
    """The first stage serves it, on `listener`. By itself it would listen on every address."""
    serving = {"is_master": True, "master_listen_fd": listener.detach()} if listener else {}
    library: Any = distributed
    return library.TCPStore(place.host, place.port, timeout=SILENCE, wait_for_workers=False, **serving)


def stage_config(config: EngineConfig, rank: int) -> EngineConfig:
    """With this stage's own device."""
    if not config.device and not find_gpus().usable:
        return replace(config, stage=rank)  # The loader takes the CPU, and warns if there is a GPU that it cannot use.
    names = (config.device or "cuda").split(",")
    if names == ["cuda"]:
        names = [f"cuda:{os.environ.get('LOCAL_RANK', rank)}"] * config.stages
    elif names == ["cpu"]:
        names *= config.stages
    if len(names) != config.stages or len({name.partition(":")[0] for name in names}) > 1:
        raise ModelError(f"{config.stages} stages need as many devices of one kind, such as cuda:0,cuda:1, or cpu.")
    return replace(config, stage=rank, device=names[rank])


class Ring:
    """Steps travel by gloo. Hidden states travel by NCCL if each stage has a GPU of its own, and else by gloo."""

    def __init__(self, store: Store, place: Place, in_flight: int) -> None:
        distributed.init_process_group("gloo", store=store, rank=place.rank, world_size=place.stages, timeout=_FOREVER)
        self._before, self._next = (place.rank - 1) % place.stages, (place.rank + 1) % place.stages
        self._stages, self._in_flight = place.stages, in_flight
        self._sent: deque[list[tuple[Any, Tensor]]] = deque()
        self._fast: Any = None

    def use_nccl(self) -> None:
        """Every stage must call this, or none."""
        self._fast = self._fast or distributed.new_group(backend="nccl", timeout=_FOREVER)

    def send(self, message: object, states: Tensor | None = None) -> None:
        """Does not wait for the receiver. A tensor is kept until its step is certain to have come round."""
        layout = None if states is None else (states.shape, states.dtype, states.device.type)
        if states is not None and not self._fast:
            states = states.cpu()  # gloo sends only from the host.
        payload = torch.frombuffer(bytearray(pickle.dumps((message, layout))), dtype=torch.uint8)
        parts = [(torch.tensor([len(payload)]), None), (payload, None), (states, self._fast)]
        self._sent.append([(distributed.isend(x, self._next, group), x) for x, group in parts if x is not None])
        while len(self._sent) > self._in_flight:
            for work, _ in self._sent.popleft():
                work.wait()

    def receive(self) -> tuple[Any, Tensor | None]:
        distributed.recv(size := torch.tensor([0]), self._before)
        distributed.recv(payload := torch.empty(int(size), dtype=torch.uint8), self._before)
        message, layout = pickle.loads(payload.numpy().data)
        if layout is None:
            return message, None
        shape, dtype, device = layout
        states = torch.empty(shape, dtype=dtype, device=device if self._fast else "cpu")
        distributed.recv(states, self._before, self._fast)
        return message, states.to(device)

    def gather(self, answer: object) -> list[Any]:
        """Every stage's, in order. Every stage must call this."""
        answers: list[Any] = [None] * self._stages
        distributed.all_gather_object(answers, answer)
        return answers
