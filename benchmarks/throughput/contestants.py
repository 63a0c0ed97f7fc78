"""Each way to run a workload, always from a cold prefix cache."""

import json
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

from benchmarks.sandbox import sandbox
from benchmarks.throughput import peer
from benchmarks.workloads import Case
from engine import Engine
from fleet.settings import Settings
from fleet.streams.frames import channel
from producer import Client

_RUN = "benchmark"
_SILENCE_S = 300
_MEMORY_EVERY_S = 2


@dataclass(frozen=True, slots=True)
class Setup:
    model: str
    threads: int
    settings: dict[str, Any] = field(default_factory=dict)
    """Of Tokenmill's engine. Each has a variable of the same name."""


@dataclass(slots=True)
class Timing:
    tokens: int = 0
    seconds: float = 0.0
    peak_bytes: int = 0


def time_fleet(setup: Setup, case: Case) -> Timing:
    """From the call of `Client.enqueue` to hearing `run_done`, with Flower and a subscriber."""
    variables = {name.upper(): str(value) for name, value in (setup.settings | {"threads": setup.threads}).items()}
    rows = [{"prompt": job.prompt, **job.options} for job in case.jobs]
    with sandbox(**variables) as box, patch.dict(os.environ, box.env):
        box.run("fleet", "up", "-m", setup.model)
        processes = box.processes()  # Looking for them again and again would slow them.
        with _measuring(lambda: processes) as timing, Client() as client, box.redis().pubsub() as frames:
            list(client.enqueue([{"prompt": list(range(100, 120)), "max_tokens": 4}], setup.model).results())
            frames.subscribe(channel(_RUN))
            frames.get_message(timeout=_SILENCE_S)
            started = time.perf_counter()
            client.enqueue(rows, setup.model, name=_RUN)
            while message := frames.get_message(timeout=_SILENCE_S):
                if json.loads(message["data"])["events"][-1]["type"] == "run_done":
                    break
            timing.seconds = time.perf_counter() - started
        timing.tokens = box.status(_RUN)["usage"]["completion_tokens"]
    return timing


def time_engine(setup: Setup, case: Case) -> Timing:
    cache = str(Settings.from_environment().kernel_cache)
    with Engine(setup.model, device="cpu", threads=setup.threads, kernel_cache=cache, **setup.settings) as engine:
        with _measuring(lambda: [psutil.Process(engine.pid)]) as timing:
            engine.submit(list(range(100, 120)), max_tokens=4).result()
            started = time.perf_counter()
            handles = [engine.submit(job.prompt, **job.options) for job in case.jobs]
            timing.tokens = sum(handle.result().usage.completion_tokens for handle in handles)
            timing.seconds = time.perf_counter() - started
        return timing


@contextmanager
def running_peer(environment: Path, setup: Setup) -> Iterator[Callable[[Case], Timing]]:
    """`environment` is named after its peer. That can take minutes to load, so it is frozen between runs."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log, ExitStack() as stack:
        command = [f"{environment}/bin/python", "-I", peer.__file__, environment.name, setup.model, str(setup.threads)]
        child = psutil.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, text=True)

        def family() -> list[psutil.Process]:
            return [child, *child.children(recursive=True)] if child.poll() is None else []

        def tell(number: int) -> None:
            for process in family():
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

        def run(case: Case) -> Timing:
            question, answer = Path(folder, "jobs.json"), Path(folder, "jobs.done")
            question.write_text(json.dumps([asdict(job) for job in case.jobs]))
            tell(signal.SIGCONT)
            print(question, file=child.stdin, flush=True)
            with _measuring(family) as timing:
                while not answer.exists():
                    if child.poll() is not None:
                        raise SystemExit(f"{environment.name} failed:\n{Path(log.name).read_text()[-3000:]}")
                    time.sleep(0.5)
            tell(signal.SIGSTOP)
            timing.tokens, timing.seconds = json.loads(answer.read_text())
            answer.unlink()
            return timing

        stack.callback(tell, signal.SIGKILL)
        tell(signal.SIGSTOP)
        yield run


@contextmanager
def _measuring(processes: Callable[[], list[psutil.Process]]) -> Iterator[Timing]:
    """Notes the peak of the processes' resident memory, in sum."""
    timing, over = Timing(), threading.Event()

    def resident_bytes(process: psutil.Process) -> int:
        with suppress(psutil.NoSuchProcess):
            return process.memory_info().rss
        return 0

    def watch() -> None:
        while True:
            timing.peak_bytes = max(timing.peak_bytes, sum(map(resident_bytes, processes())))
            if over.wait(_MEMORY_EVERY_S):
                return

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield timing
    finally:
        over.set()
        watcher.join()
