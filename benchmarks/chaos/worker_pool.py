"""Keeps a number of workers running, as a service manager would, and notes those that exit for no reason."""

import multiprocessing
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess

from benchmarks.chaos import worker_process
from benchmarks.chaos.journal import Journal
from benchmarks.chaos.worker_process import SCRIPTED_MODEL, WorkerSetup


class WorkerPool:
    """Any thread may use it. Workers are forked from a process that has their imports, so that a start is cheap."""

    def __init__(self, setup: WorkerSetup, size: int, journal: Journal) -> None:
        self._setup = setup
        self._size = size
        self._journal = journal
        self._context = multiprocessing.get_context("forkserver")
        modules = [worker_process.__name__]
        if setup.model != SCRIPTED_MODEL:
            modules.append("worker.backends.local_engine")
        self._context.set_forkserver_preload(modules)
        self._lock = threading.Lock()
        self._workers: dict[int, BaseProcess] = {}
        self._victims: set[int] = set()
        self._doomed: set[int] = set()
        self.unexplained_exits: list[str] = []

    def pids(self) -> list[int]:
        with self._lock:
            return [pid for pid, worker in self._workers.items() if worker.is_alive()]

    def unharmed_pids(self) -> list[int]:
        """The workers that no fault is acting on."""
        return [pid for pid in self.pids() if pid not in self._victims and pid not in self._doomed]

    @contextmanager
    def harming(self, pid: int) -> Iterator[None]:
        self._victims.add(pid)
        try:
            yield
        finally:
            self._victims.discard(pid)

    def expect_exit(self, pid: int) -> None:
        self._doomed.add(pid)

    def replace_dead_workers(self) -> None:
        with self._lock:
            for pid, worker in list(self._workers.items()):
                if not worker.is_alive():
                    self._note_exit(pid, worker.exitcode)
                    del self._workers[pid]
                    worker.close()
            while len(self._workers) < self._size:
                worker = self._context.Process(target=worker_process.serve, args=(self._setup,))
                worker.start()
                assert worker.pid, "It has started."
                self._workers[worker.pid] = worker

    @contextmanager
    def all_dead(self) -> Iterator[None]:
        """Kill every worker, and start none until the block ends."""
        with self._lock:
            for worker in self._workers.values():
                worker.kill()
            for worker in self._workers.values():
                worker.join()
            self._workers.clear()
            yield

    def close(self) -> None:
        with self.all_dead():
            self._size = 0

    def _note_exit(self, pid: int, status: int | None) -> None:
        """A worker that starts while a server is away may exit. One that has got going must stay."""
        self._journal.catch_up()
        was_killed = status is not None and status < 0
        was_poisoned = was_killed and any(crash.pid == pid for crash in self._journal.crashes)
        if pid in self._journal.ready_pids and pid not in self._doomed and not was_poisoned:
            self.unexplained_exits.append(f"Worker {pid} exited by itself, with status {status}.")
