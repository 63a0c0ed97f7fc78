"""The step loop."""

from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Protocol, TypeVar

from engine.core.messages import Abort, Note, Release, ReloadWeights, Submit
from engine.core.scheduler import Scheduler
from engine.core.step import Step

Hidden = TypeVar("Hidden")
Drawn = tuple[list[int], list[Note]]


class StepRunner(Protocol[Hidden]):
    """Neither call waits for the device. What `sample` returns does, and gives the tokens."""

    @property
    def graph_steps(self) -> int: ...

    def forward(self, step: Step) -> Hidden: ...

    def sample(self, step: Step, hidden: Hidden) -> Callable[[], Drawn]: ...


def run_loop(scheduler: Scheduler, runner: StepRunner[Hidden], front: Connection, depth: int) -> ReloadWeights | None:
    """Serve `front` until it sends None or a `ReloadWeights`, launching up to `depth` steps before it reads tokens."""
    in_flight: deque[Callable[[], Drawn]] = deque()
    reload: ReloadWeights | None = None
    while not (reload and scheduler.idle):
        while front.poll(None if scheduler.idle else 0):
            if (commands := front.recv()) is None:
                return None
            for command in commands:
                if isinstance(command, Submit):
                    scheduler.submit(command)
                elif isinstance(command, Abort):
                    scheduler.abort(command)
                elif isinstance(command, Release):
                    scheduler.release(command.hold)
                else:
                    reload = command
            if scheduler.idle:
                break

        if step := scheduler.plan():
            in_flight.append(runner.sample(step, runner.forward(step)))
        if in_flight and (step is None or len(in_flight) == depth):
            scheduler.apply(*in_flight.popleft()())
        scheduler.expire()
        front.send(scheduler.report(runner.graph_steps))
    return reload
