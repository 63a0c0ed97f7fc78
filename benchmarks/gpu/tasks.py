"""Runs tasks, each in a process of its own, so that a crash or a hang hides nothing else."""

import faulthandler
import multiprocessing
import os
import re
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Literal

Status = Literal["passed", "skipped", "FAILED", "OUT OF TIME"]

_SKIPPED = 77  # an exit status
_ERROR_LINES = 30


class SkippedError(Exception):
    """This machine lacks something that the task needs."""


@dataclass(frozen=True, slots=True)
class Task:
    """`work` prints what it finds, and raises if that is wrong. It must be possible to pickle it."""

    part: str
    name: str
    work: Callable[[], object]


@dataclass(frozen=True, slots=True)
class Outcome:
    task: Task
    status: Status
    seconds: float
    lines: list[str]
    """What the task printed, and after a failure the end of its stderr."""


@dataclass(frozen=True, slots=True)
class _Running:
    task: Task
    process: BaseProcess
    started: float


class TaskRunner:
    def __init__(self, logs: Path, preload: list[str]) -> None:
        """Each task's stdout and stderr go to `logs`. The modules of `preload` are imported once for all tasks."""
        self._logs = logs
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(preload)

    def run(self, tasks: Sequence[Task], at_once: int, deadline: float) -> Iterator[Outcome]:
        """Every task's outcome, as it ends. `deadline` is a time of the monotonic clock."""
        waiting = deque(tasks)
        running: list[_Running] = []
        try:
            while (waiting or running) and time.monotonic() < deadline:
                while waiting and len(running) < at_once:
                    running.append(self._start(waiting.popleft(), deadline))
                wait([each.process.sentinel for each in running], deadline - time.monotonic())
                for each in [each for each in running if each.process.exitcode is not None]:
                    running.remove(each)
                    yield self._finish(each)
            while running:
                yield self._finish(running.pop(0))
            for task in waiting:
                yield Outcome(task, "OUT OF TIME", 0, ["It was not started."])
        finally:
            for each in running:
                _kill(each.process)

    def _start(self, task: Task, deadline: float) -> _Running:
        paths = self._log(task, "out"), self._log(task, "err")
        for path in paths:
            path.write_bytes(b"")
        process = self._context.Process(target=_perform, args=(task.work, *paths, deadline))
        process.start()
        return _Running(task, process, time.monotonic())

    def _finish(self, running: _Running) -> Outcome:
        exit_status = running.process.exitcode
        _kill(running.process)
        statuses: dict[int | None, Status] = {0: "passed", _SKIPPED: "skipped", None: "OUT OF TIME"}
        status = statuses.get(exit_status, "FAILED")
        lines = self._log(running.task, "out").read_text(errors="replace").splitlines()
        if status not in ("passed", "skipped"):
            lines += self._log(running.task, "err").read_text(errors="replace").splitlines()[-_ERROR_LINES:]
        if exit_status and exit_status < 0:
            lines.append(f"Its process was ended by {signal.Signals(-exit_status).name}.")
        return Outcome(running.task, status, time.monotonic() - running.started, lines)

    def _log(self, task: Task, ending: str) -> Path:
        return self._logs / (re.sub(r"[^\w.]+", "-", f"{task.part}-{task.name}") + f".{ending}")


def _perform(work: Callable[[], object], stdout: Path, stderr: Path, deadline: float) -> None:
    os.setsid()
    for path, descriptor in ((stdout, 1), (stderr, 2)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.stdout = os.fdopen(1, "w", buffering=1, closefd=False)
    # A crash or a hang leaves each thread's stack in the log. The alarm ends a task whose runner was killed.
    faulthandler.enable()
    seconds_left = max(1, deadline - time.monotonic())
    faulthandler.dump_traceback_later(seconds_left - 0.5)
    signal.alarm(int(seconds_left) + 5)
    try:
        work()
    except SkippedError as reason:
        print(reason)
        sys.exit(_SKIPPED)


def _kill(process: BaseProcess) -> None:
    """With whatever it has started."""
    if process.pid:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join(timeout=2)
