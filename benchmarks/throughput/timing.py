"""What a contestant is given, what it reports, and how its memory is watched meanwhile."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

from benchmarks.workloads import Case

_MEMORY_INTERVAL_S = 2


@dataclass(frozen=True, slots=True)
class Setup:
    model: str
    threads: int
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings of Tokenmill's engine. The fleet gets each as the environment variable of the same name."""
    kv_cache_gib: int | None = None
    """None leaves the size to the engine."""


@dataclass(slots=True)
class Timing:
    """What one contestant took for one workload."""

    tokens: int = 0
    seconds: float = 0.0
    peak_bytes: int = 0
    version: str = ""
    precision: str = ""
    """What the engine says that it used."""

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.seconds


TimeCase = Callable[[Case], Timing]
"""Times a case on a contestant that stays loaded. Its prefix cache starts empty, and between cases it uses no CPU."""


def send_signal(processes: Iterable[psutil.Process], signal_number: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


@contextmanager
def tracking_memory(find_processes: Callable[[], list[psutil.Process]]) -> Iterator[Timing]:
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
