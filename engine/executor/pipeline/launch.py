"""Starts the processes of the later stages, and tells them where to find the first. This does not import torch."""

import os
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from engine.errors import EngineError, ModelError
from engine.subprocesses import STOP_SIGNALS, start_module

EXIT_NO_FIRST_STAGE = 3
"""The exit status of a stage that found no first stage to join."""
_TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True, slots=True)
class Rendezvous:
    """What a stage needs to join its pipeline: its own rank, and the address at which the first stage listens."""

    rank: int
    stages: int
    host: str
    port: int

    @classmethod
    def from_torchrun(cls, stages: int) -> Self | None:
        """Read torchrun's environment variables. Returns None if they are not set, or there is only one stage."""
        if stages == 1 or not all(name in os.environ for name in _TORCHRUN_VARIABLES):
            return None
        world_size = int(os.environ["WORLD_SIZE"])
        if world_size != stages:
            processes = "1 process" if world_size == 1 else f"{world_size} processes"
            raise ModelError(f"torchrun started {processes} for {stages} stages. Make the two numbers equal.")
        # torchrun's own store, on MASTER_PORT, outlives a restart of the pipeline. The pipeline needs a fresh one.
        port = int(os.environ["MASTER_PORT"]) + 1
        return cls(rank=int(os.environ["RANK"]), stages=stages, host=os.environ["MASTER_ADDR"], port=port)

    @property
    def is_last_stage(self) -> bool:
        return self.rank == self.stages - 1


def start_stage(rendezvous: Rendezvous) -> subprocess.Popen[bytes]:
    """Start the process of a later stage."""
    module = "engine.executor.pipeline.stage"
    return start_module(module, rendezvous.rank, rendezvous.stages, rendezvous.host, rendezvous.port)


def keep_stage_running(rendezvous: Rendezvous, grace_s: float) -> None:
    """Run a later stage, and start it again whenever it ends. Raises EngineError once the first stage is gone.

    After a signal to stop, it returns when the first stage has saved its jobs and ended, or after `grace_s`.
    """
    for signal_number in STOP_SIGNALS:
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, signal.default_int_handler)
    while True:
        with start_stage(rendezvous) as process:
            try:
                exit_status = process.wait()
            except KeyboardInterrupt:
                # torchrun repeats the signal that a whole process tree gets, and that must not end the wait.
                for signal_number in STOP_SIGNALS:
                    signal.signal(signal_number, signal.SIG_IGN)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(grace_s)
                return
            finally:
                process.kill()
        if exit_status == EXIT_NO_FIRST_STAGE:
            raise EngineError(
                f"The first stage does not answer at {rendezvous.host}:{rendezvous.port}."
                " Check that the worker with rank 0 is running, and that this machine can reach that port."
            )
