"""Keeps contestants loaded between their turns, as far as memory allows."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from benchmarks.throughput.contestants import Contestant
from benchmarks.throughput.timing import TimeCase, Timing
from benchmarks.workloads import Case

Start = Callable[[Contestant], AbstractContextManager[TimeCase]]

_SLOWEST_TO_START = "vllm"


class Lineup:
    """Starts each contestant at its first turn. While memory is short, others are stopped, to start again later."""

    def __init__(self, start: Start, is_memory_short: Callable[[], bool]) -> None:
        self._start = start
        self._is_memory_short = is_memory_short
        self._running: dict[Contestant, tuple[TimeCase, ExitStack]] = {}

    def time_case(self, contestant: Contestant, case: Case) -> Timing:
        self._make_room_for(contestant)
        if contestant not in self._running:
            cleanup = ExitStack()
            self._running[contestant] = (cleanup.enter_context(self._start(contestant)), cleanup)
        time_case, _ = self._running[contestant]
        return time_case(case)

    def stop(self, contestant: Contestant) -> None:
        if contestant in self._running:
            _, cleanup = self._running.pop(contestant)
            cleanup.close()

    def close(self) -> None:
        with ExitStack() as stack:  # It goes on to the others if one fails to stop.
            for contestant in self._running:
                stack.callback(self.stop, contestant)

    def _make_room_for(self, contestant: Contestant) -> None:
        """Stop the latest to have started first, so that the same few are restarted and the rest stay loaded."""
        others = [other for other in reversed(self._running) if other != contestant]
        others.sort(key=lambda other: other.engine == _SLOWEST_TO_START)
        for other in others:
            if not self._is_memory_short():
                return
            print(f"  Memory is short, so {other.name} is stopped until its next turn.", flush=True)
            self.stop(other)
