"""One worker of the chaos test. It is the real `WorkerService`, over a scripted backend or a real engine."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import psutil

from benchmarks.chaos.journal import JournalWriter
from benchmarks.chaos.scripted_backend import MAX_SEQUENCES, ScriptedBackend
from benchmarks.chaos.watched_backend import WatchedBackend
from fleet.connection import connect
from fleet.errors import TokenmillError
from fleet.settings import Settings
from worker.backends.base import Backend
from worker.monitoring.logs import set_up_logs
from worker.run_weights import ModelSource
from worker.service import Timeouts, WorkerService

SCRIPTED_MODEL = "scripted"

KILL_ENGINE = signal.SIGUSR1
HANG_ENGINE = signal.SIGUSR2
STALL_TIMEOUT_S = 4

_SERVER_PROGRAMS = ("postgres", "redis-server")
_ANY_FREE_PORT = 0


@dataclass(frozen=True, slots=True)
class WorkerSetup:
    settings: Settings
    model: str
    """`SCRIPTED_MODEL`, or the folder of a model for the real engine."""
    journal: Path
    log: Path


def engine_processes(worker_pid: int) -> list[psutil.Process]:
    """The processes beneath a worker, without the local servers that it may have started."""
    processes = []
    with suppress(psutil.NoSuchProcess):
        for process in psutil.Process(worker_pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if process.name() not in _SERVER_PROGRAMS:
                    processes.append(process)
    return processes


def serve(setup: WorkerSetup) -> None:
    """Run the worker in this process. The signals `KILL_ENGINE` and `HANG_ENGINE` do that to its backend."""
    with setup.log.open("a") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    set_up_logs()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    journal = JournalWriter(setup.journal)
    engines = _ScriptedEngines() if setup.model == SCRIPTED_MODEL else _RealEngines(setup)
    signal.signal(KILL_ENGINE, lambda *_: engines.kill())
    signal.signal(HANG_ENGINE, lambda *_: engines.hang())

    def load(weights: str | None, commit: str | None) -> Backend:
        backend = WatchedBackend(engines.start(), journal, engines.kill)
        journal.write("ready")
        return cast(Backend, backend)

    try:
        with connect(setup.settings) as fleet:
            service = WorkerService(fleet, setup.model, Timeouts(stall_s=STALL_TIMEOUT_S))
            service.run(ModelSource(setup.model, load, setup.settings.cache), "127.0.0.1", _ANY_FREE_PORT)
    except TokenmillError as error:
        print(f"Error in worker {os.getpid()}: {error}", file=sys.stderr)
        sys.exit(error.exit_status)


class _ScriptedEngines:
    def start(self) -> Backend:
        self._current = ScriptedBackend()
        return self._current

    def kill(self) -> None:
        self._current.close("The engine was killed.")

    def hang(self) -> None:
        self._current.is_hung = True


class _RealEngines:
    def __init__(self, setup: WorkerSetup) -> None:
        self._setup = setup

    def start(self) -> Backend:
        from worker.backends.local_engine import load_engine  # It imports torch.

        kernel_cache = str(self._setup.settings.kernel_cache)
        settings = {"device": "cpu", "threads": 1, "max_sequences": MAX_SEQUENCES, "kernel_cache": kernel_cache}
        return load_engine(self._setup.model, settings)

    def kill(self) -> None:
        self._for_each_process(psutil.Process.kill)

    def hang(self) -> None:
        self._for_each_process(psutil.Process.suspend)

    def _for_each_process(self, action: Callable[[psutil.Process], None]) -> None:
        for process in engine_processes(os.getpid()):
            with suppress(psutil.NoSuchProcess):
                action(process)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent, "The pool starts this process."
    parent.join()
    os._exit(1)
