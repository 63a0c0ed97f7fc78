"""Runs the tasks of the GPU check, each in its own process, so that a crash or a hang in one hides no other."""

import faulthandler
import gc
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

_SKIPPED_EXIT_STATUS = 77
_SHOWN_STDERR_LINES = 30
_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2


class SkippedError(Exception):
    """A task raises this when the machine lacks something that it needs."""


@dataclass(frozen=True, slots=True)
class Task:
    part: str
    """The name by which the command line selects this task and those that belong with it."""
    name: str
    work: Callable[[], object]
    """Prints what it finds, and raises an exception if that is wrong. It must be possible to pickle it."""


@dataclass(frozen=True, slots=True)
class TaskResult:
    task: Task
    status: Status
    seconds: float
    lines: list[str]
    """What the task printed, and after a failure the end of its stderr."""

    @property
    def failed(self) -> bool:
        return _is_failure(self.status)


@dataclass(frozen=True, slots=True)
class _StartedTask:
    task: Task
    process: BaseProcess
    started: float


class TaskRunner:
    """Writes each task's stdout and stderr to files in `logs`. The modules in `preload` are imported once for all."""

    def __init__(self, logs: Path, preload: list[str]) -> None:
        self._logs = logs
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(preload)

    def run(self, tasks: Sequence[Task], at_once: int, deadline: float) -> Iterator[TaskResult]:
        """Yield every task's result as it ends. Tasks are killed at `deadline`, which is a `time.monotonic()`."""
        waiting = deque(tasks)
        running: list[_StartedTask] = []
        try:
            while (waiting or running) and time.monotonic() < deadline:
                while waiting and len(running) < at_once:
                    running.append(self._start(waiting.popleft(), deadline))
                sentinels = [started.process.sentinel for started in running]
                wait(sentinels, timeout=deadline - time.monotonic())
                ended = [started for started in running if started.process.exitcode is not None]
                for started in ended:
                    running.remove(started)
                    yield self._finish(started)

            # Any task that is left has run out of time.
            while running:
                yield self._finish(running.pop(0))
            for task in waiting:
                yield TaskResult(task, "OUT OF TIME", seconds=0, lines=["It was not started."])
        finally:
            for started in running:
                _kill_process_group(started.process)

    def _start(self, task: Task, deadline: float) -> _StartedTask:
        stdout = self._log_path(task, "out")
        stderr = self._log_path(task, "err")
        stdout.write_bytes(b"")
        stderr.write_bytes(b"")
        process = self._context.Process(target=_run_in_child, args=(task.work, stdout, stderr, deadline))
        process.start()
        return _StartedTask(task, process, time.monotonic())

    def _finish(self, started: _StartedTask) -> TaskResult:
        """Kill whatever is left of a task, and collect its output."""
        exit_status = started.process.exitcode
        _kill_process_group(started.process)
        status = _status_of(exit_status)
        lines = self._read_log(started.task, "out")
        if _is_failure(status):
            lines += self._read_log(started.task, "err")[-_SHOWN_STDERR_LINES:]
        if exit_status is not None and exit_status < 0:
            lines.append(f"Its process was ended by {signal.Signals(-exit_status).name}.")
        return TaskResult(started.task, status, time.monotonic() - started.started, lines)

    def _read_log(self, task: Task, extension: str) -> list[str]:
        return self._log_path(task, extension).read_text(errors="replace").splitlines()

    def _log_path(self, task: Task, extension: str) -> Path:
        stem = re.sub(r"[^\w.]+", "-", f"{task.part}-{task.name}")
        return self._logs / f"{stem}.{extension}"


def prepare_forked_process() -> None:
    """Call this first in a process that is forked from one that has imported torch and transformers."""
    gc.freeze()  # Loading a model collects garbage several times, which need not visit the imports.
    if os.environ.get("TRITON_INTERPRET") == "1":
        from benchmarks.gpu.triton_internals import speed_up_interpreter

        speed_up_interpreter()


def _status_of(exit_status: int | None) -> Status:
    if exit_status is None:
        return "OUT OF TIME"
    if exit_status == 0:
        return "passed"
    if exit_status == _SKIPPED_EXIT_STATUS:
        return "skipped"
    return "FAILED"


def _is_failure(status: Status) -> bool:
    return status not in ("passed", "skipped")


def _run_in_child(work: Callable[[], object], stdout: Path, stderr: Path, deadline: float) -> None:
    os.setsid()  # In a process group of its own, the task can be killed together with all that it starts.
    _redirect(_STDOUT_DESCRIPTOR, stdout)
    _redirect(_STDERR_DESCRIPTOR, stderr)
    sys.stdout = os.fdopen(_STDOUT_DESCRIPTOR, "w", buffering=1, closefd=False)

    # A crash or a hang leaves each thread's stack in the log. The alarm ends a task whose runner was killed.
    faulthandler.enable()
    seconds_left = max(1, deadline - time.monotonic())
    faulthandler.dump_traceback_later(seconds_left - 0.5)
    signal.alarm(int(seconds_left) + 5)
    prepare_forked_process()
    try:
        work()
    except SkippedError as reason:
        print(reason)
        sys.exit(_SKIPPED_EXIT_STATUS)


def _redirect(descriptor: int, path: Path) -> None:
    log = os.open(path, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, descriptor)


def _kill_process_group(process: BaseProcess) -> None:
    """Kill a task's process and whatever it has started."""
    if process.pid:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join(timeout=2)
