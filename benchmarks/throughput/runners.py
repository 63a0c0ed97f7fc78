"""Times one workload on the whole fleet, on the bare engine, or on a peer. Each starts with a cold prefix cache."""

import json
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

from benchmarks.sandbox import sandbox
from benchmarks.throughput import peer
from benchmarks.throughput.peer import WARM_UP_PROMPT, WARM_UP_TOKENS
from benchmarks.workloads import Case
from engine import Engine
from fleet.settings import Settings
from fleet.streams.frames import channel
from producer import Client

_RUN = "benchmark"
_FRAME_TIMEOUT_S = 300
_MEMORY_INTERVAL_S = 2
_SHOWN_LOG_CHARACTERS = 3000


@dataclass(frozen=True, slots=True)
class Setup:
    model: str
    threads: int
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings of Tokenmill's engine. The fleet gets each as the environment variable of the same name."""


@dataclass(slots=True)
class Timing:
    """What one contestant took for one workload."""

    tokens: int = 0
    seconds: float = 0.0
    peak_bytes: int = 0

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.seconds


def time_fleet(setup: Setup, case: Case) -> Timing:
    """Time a new local fleet, with Flower, from `Client.enqueue` until a stream's subscriber receives `run_done`."""
    settings = setup.settings | {"threads": setup.threads}
    variables = {name.upper(): str(value) for name, value in settings.items()}
    rows = [{"prompt": job.prompt, **job.options} for job in case.jobs]
    with sandbox(**variables) as box, patch.dict(os.environ, box.env):
        box.run("fleet", "up", "-m", setup.model)
        processes = box.processes()  # Searching for them again and again would slow them down.
        with _tracking_memory(lambda: processes) as timing, Client() as client, box.redis().pubsub() as subscription:
            warm_up = client.enqueue([{"prompt": WARM_UP_PROMPT, "max_tokens": WARM_UP_TOKENS}], setup.model)
            list(warm_up.results())
            subscription.subscribe(channel(_RUN))
            subscription.get_message(timeout=_FRAME_TIMEOUT_S)  # Redis confirms the subscription.

            started = time.perf_counter()
            client.enqueue(rows, setup.model, name=_RUN)
            while message := subscription.get_message(timeout=_FRAME_TIMEOUT_S):
                events = json.loads(message["data"])["events"]
                if events[-1]["type"] == "run_done":
                    break
            timing.seconds = time.perf_counter() - started
        timing.tokens = box.status(_RUN)["usage"]["completion_tokens"]
    return timing


def time_engine(setup: Setup, case: Case) -> Timing:
    """Time a new engine, without the fleet, from the first submission to the last result."""
    kernel_cache = str(Settings.from_environment().kernel_cache)
    with (
        Engine(setup.model, device="cpu", threads=setup.threads, kernel_cache=kernel_cache, **setup.settings) as engine,
        _tracking_memory(lambda: [psutil.Process(engine.pid)]) as timing,
    ):
        engine.submit(WARM_UP_PROMPT, max_tokens=WARM_UP_TOKENS).result()

        started = time.perf_counter()
        handles = [engine.submit(job.prompt, **job.options) for job in case.jobs]
        timing.tokens = sum(handle.result().usage.completion_tokens for handle in handles)
        timing.seconds = time.perf_counter() - started
    return timing


@contextmanager
def running_peer(environment: Path, setup: Setup) -> Iterator[Callable[[Case], Timing]]:
    """Start the peer that a virtual environment is named after, and provide a function that times a case on it."""
    with tempfile.TemporaryDirectory() as folder:
        process = _PeerProcess(environment, setup, Path(folder))
        try:
            process.send_signal(signal.SIGSTOP)
            yield process.time_case
        finally:
            process.send_signal(signal.SIGKILL)


class _PeerProcess:
    """Runs `peer.py` in a peer's environment. A peer can take minutes to load, so it is suspended between cases."""

    def __init__(self, environment: Path, setup: Setup, folder: Path) -> None:
        self._name = environment.name
        self._jobs_file = folder / "jobs.json"
        self._result_file = folder / "jobs.done"
        self._log_file = folder / "log"
        command = [f"{environment}/bin/python", "-I", peer.__file__, self._name, setup.model, str(setup.threads)]
        with self._log_file.open("w") as log:
            self._child = psutil.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, text=True)

    def time_case(self, case: Case) -> Timing:
        self._jobs_file.write_text(json.dumps([asdict(job) for job in case.jobs]))
        self.send_signal(signal.SIGCONT)
        print(self._jobs_file, file=self._child.stdin, flush=True)
        with _tracking_memory(self._processes) as timing:
            self._wait_for_result()
        self.send_signal(signal.SIGSTOP)

        result = json.loads(self._result_file.read_text())
        self._result_file.unlink()
        timing.tokens = result["tokens"]
        timing.seconds = result["seconds"]
        return timing

    def send_signal(self, signal_number: int) -> None:
        """Signal the peer and every process that it has started."""
        for process in self._processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal_number)

    def _wait_for_result(self) -> None:
        while not self._result_file.exists():
            if self._child.poll() is not None:
                end_of_log = self._log_file.read_text()[-_SHOWN_LOG_CHARACTERS:]
                raise SystemExit(f"{self._name} failed:\n{end_of_log}")
            time.sleep(0.5)

    def _processes(self) -> list[psutil.Process]:
        if self._child.poll() is not None:
            return []
        return [self._child, *self._child.children(recursive=True)]


@contextmanager
def _tracking_memory(find_processes: Callable[[], list[psutil.Process]]) -> Iterator[Timing]:
    """Provide a `Timing` whose `peak_bytes` a thread keeps at the peak of the processes' total resident memory."""
    timing = Timing()
    finished = threading.Event()

    def track() -> None:
        while True:
            total_bytes = sum(_resident_bytes(process) for process in find_processes())
            timing.peak_bytes = max(timing.peak_bytes, total_bytes)
            if finished.wait(_MEMORY_INTERVAL_S):
                return

    tracker = threading.Thread(target=track)
    tracker.start()
    try:
        yield timing
    finally:
        finished.set()
        tracker.join()


def _resident_bytes(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.NoSuchProcess:
        return 0
