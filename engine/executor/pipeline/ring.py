"""The connections between the stages: each sends to the next, and the last sends to the first.

Messages are pickles, so the network between the stages must be trusted.
"""

import pickle
import socket
from collections import deque
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from engine.config import EngineConfig
from engine.executor.pipeline.launch import Rendezvous

Store = Any
"""torch's `TCPStore`, a dictionary that the stages share. Its type stubs are incomplete."""
STORE_TIMEOUT = timedelta(seconds=60)
MAX_IN_FLIGHT_KEY = "in_flight"
"""The key in the store under which the first stage tells the others how many steps can be in flight."""
# A stage waits for as long as the fleet is idle. Heartbeats, and not this timeout, detect a stage that has died.
_NO_TIMEOUT = timedelta(days=365)


def open_store(rendezvous: Rendezvous, listener: socket.socket | None = None) -> Store:
    """Connect to the pipeline's store or, in the first stage, serve it on `listener`.

    The first stage brings its own socket, because torch would otherwise listen on every address.
    """
    server_options: dict[str, Any] = {}
    if listener:
        server_options = {"is_master": True, "master_listen_fd": listener.detach()}
    untyped_distributed: Any = distributed
    return untyped_distributed.TCPStore(
        rendezvous.host, rendezvous.port, timeout=STORE_TIMEOUT, wait_for_workers=False, **server_options
    )


@dataclass(frozen=True, slots=True)
class LoadCommand:
    """Tells every stage to load the weights that `config` names, or only to check them."""

    config: EngineConfig
    only_check: bool


class Received(NamedTuple):
    """A message from the previous stage, and the hidden states that came with it."""

    message: Any
    hidden_states: Tensor | None


class _PendingSend(NamedTuple):
    work: Any
    tensor: Tensor
    """It is kept here so that it is not freed while it is being sent."""


class Ring:
    """One stage's connections to its neighbours.

    Messages travel by gloo. Hidden states travel by NCCL if each stage has a GPU of its own, and otherwise by gloo.
    """

    def __init__(self, store: Store, rendezvous: Rendezvous, max_in_flight: int) -> None:
        rank = rendezvous.rank
        self._stages = rendezvous.stages
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=self._stages, timeout=_NO_TIMEOUT)
        self._previous_rank = (rank - 1) % self._stages
        self._next_rank = (rank + 1) % self._stages
        self._max_in_flight = max_in_flight
        self._pending_messages: deque[list[_PendingSend]] = deque()
        self._nccl_group: Any = None

    def use_nccl(self) -> None:
        """Send hidden states by NCCL from here on. Either every stage must call this, or none."""
        if self._nccl_group is None:
            self._nccl_group = distributed.new_group(backend="nccl", timeout=_NO_TIMEOUT)

    def send(self, message: object, hidden_states: Tensor | None = None) -> None:
        """Send to the next stage, without waiting for it to receive."""
        layout = None
        if hidden_states is not None:
            layout = (hidden_states.shape, hidden_states.dtype, hidden_states.device.type)
            if self._nccl_group is None:
                hidden_states = hidden_states.cpu()  # gloo sends only from the host.
        pickled = pickle.dumps((message, layout))
        payload = torch.frombuffer(bytearray(pickled), dtype=torch.uint8)
        payload_size = torch.tensor([len(payload)])

        sends = [self._start_send(payload_size), self._start_send(payload)]
        if hidden_states is not None:
            sends.append(self._start_send(hidden_states, self._nccl_group))
        self._pending_messages.append(sends)
        # A message that is older than all the steps in flight has certainly arrived, so this does not block.
        while len(self._pending_messages) > self._max_in_flight:
            for pending in self._pending_messages.popleft():
                pending.work.wait()

    def receive(self) -> Received:
        """Wait for the previous stage's next message."""
        payload_size = torch.tensor([0])
        distributed.recv(payload_size, self._previous_rank)
        payload = torch.empty(int(payload_size), dtype=torch.uint8)
        distributed.recv(payload, self._previous_rank)
        message, layout = pickle.loads(payload.numpy().data)
        if layout is None:
            return Received(message, None)

        shape, dtype, device = layout
        receiving_device = "cpu" if self._nccl_group is None else device
        hidden_states = torch.empty(shape, dtype=dtype, device=receiving_device)
        distributed.recv(hidden_states, self._previous_rank, self._nccl_group)
        return Received(message, hidden_states.to(device))

    def all_gather(self, value: object) -> list[Any]:
        """The value of every stage, in the order of their ranks. Every stage must call this."""
        values: list[Any] = [None] * self._stages
        distributed.all_gather_object(values, value)
        return values

    def _start_send(self, tensor: Tensor, group: Any = None) -> _PendingSend:
        work = distributed.isend(tensor, self._next_rank, group)
        return _PendingSend(work, tensor)
