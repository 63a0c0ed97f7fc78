"""Checks that a run survives random faults without losing or repeating a token.

Two workers serve one run on a tiny model, while processes are killed, frozen and restarted in a random order.
Afterwards the stored results, the usage and the streamed text are checked against each other.

    python -m benchmarks.chaos --seed 0
"""

import random
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import psutil
import typer

from benchmarks import faults
from benchmarks.sandbox import Sandbox, sandbox, until
from benchmarks.synthetic import save_tiny_model
from fleet.store.workers import LEASE_S
from fleet.streams.frames import channel

_RUN = "chaos"
_WORKERS = 2
_REPEATED_FAULTS = 3
_POLL_S = 0.2

Fault = Callable[[], None]


class FaultInjector:
    """Starts a sandbox's workers, and has a method for each fault that it can cause there."""

    def __init__(self, box: Sandbox, model: str, rng: random.Random, reader_pid: int) -> None:
        self._box = box
        self._model = model
        self._rng = rng
        self._reader_pid = reader_pid
        self._workers: list[subprocess.Popen[str]] = []

    def plan(self) -> list[Fault]:
        """Return every fault once, and a few twice, in a random order."""
        every_fault: list[Fault] = [
            self.kill_worker,
            self.stop_worker,
            self.freeze_worker,
            self.kill_engine,
            self.hang_engine,
            self.kill_producer,
            self.flush_redis,
            self.restart_redis,
            self.restart_postgres,
            self.pause_run,
            self.kill_everything,
        ]
        plan = every_fault + self._rng.sample(every_fault, _REPEATED_FAULTS)
        self._rng.shuffle(plan)
        return plan

    def start_missing_workers(self) -> None:
        self._workers = [worker for worker in self._workers if worker.poll() is None]
        while len(self._workers) < _WORKERS:
            self._workers.append(self._box.start_logged("worker", "start", "-m", self._model))

    def kill_worker(self) -> None:
        self._choose_worker().kill()

    def stop_worker(self) -> None:
        self._choose_worker().terminate()

    def freeze_worker(self) -> None:
        """Suspend a worker until its leases have expired, and then let it continue."""
        worker = self._choose_worker()
        worker.suspend()
        time.sleep(LEASE_S + 3)
        worker.resume()

    def kill_engine(self) -> None:
        self._signal_engine(signal.SIGKILL)

    def hang_engine(self) -> None:
        self._signal_engine(signal.SIGSTOP)

    def kill_producer(self) -> None:
        """Kill a producer while it is copying another run's jobs into Postgres."""
        long_rows = ({"prompt": f"{number} " * 30_000} for number in range(300))
        file = self._box.write(long_rows, "doomed.jsonl")
        producer = self._box.start_logged("producer", "enqueue", file, "-m", "another")
        until(lambda: self._box.sql("SELECT 1 FROM pg_stat_progress_copy"))
        producer.kill()

    def flush_redis(self) -> None:
        self._box.redis().flushall()

    def restart_redis(self) -> None:
        faults.restart(self._box, self._box.servers.redis)

    def restart_postgres(self) -> None:
        faults.restart(self._box, self._box.servers.postgres)

    def pause_run(self) -> None:
        for command in ("pause", "resume"):
            self._box.start_logged("producer", command, _RUN).wait()

    def kill_everything(self) -> None:
        """Kill every process except the stream's reader, and start the servers again."""
        faults.kill_everything(self._box, spared=[self._reader_pid])
        self._box.run("fleet", "up")

    def _choose_worker(self) -> psutil.Process:
        """Choose a random worker, and prefer one that holds jobs."""
        lease_holders = {pid for (pid,) in self._box.sql("SELECT pid FROM workers JOIN chunks ON worker = name")}
        pids = [worker.pid for worker in self._workers]
        busy_pids = [pid for pid in pids if pid in lease_holders]
        return psutil.Process(self._rng.choice(busy_pids or pids))

    def _signal_engine(self, signal_number: int) -> None:
        for engine in self._choose_worker().children():
            engine.send_signal(signal_number)


def main(seed: int = 0, jobs: int = 20_000) -> None:
    rng = random.Random(seed)
    with sandbox(THREADS="1", STALL_TIMEOUT="5s") as box:
        box.run("fleet", "up")
        model = save_tiny_model(box.folder / "model")
        box.enqueue(_random_rows(rng, jobs), "-m", model, "--name", _RUN, "--ignore-eos")

        started = time.monotonic()
        stream_file = box.folder / "stream.jsonl"
        with stream_file.open("w") as output:
            reader = box.start("producer", "stream", _RUN, "--json", stdout=output, stderr=subprocess.DEVNULL)
        # This subscriber never reads its messages, which must not hold up the run.
        stalled_subscriber = box.redis().pubsub()
        stalled_subscriber.subscribe(channel(_RUN))

        injector = FaultInjector(box, model, rng, reader.pid)
        plan = injector.plan()
        injected = 0
        while reader.poll() is None:
            injector.start_missing_workers()
            finished = box.finished_jobs()
            # The faults are spread evenly over the run, with some jobs left over after the last.
            next_fault_after = jobs * (injected + 1) / (len(plan) + 3)
            if injected < len(plan) and next_fault_after < finished < jobs:
                fault = plan[injected]
                print(f"{time.monotonic() - started:4.0f} s, {finished:6} jobs: {fault.__name__}", flush=True)
                with suppress(psutil.NoSuchProcess):
                    fault()
                injected += 1
            time.sleep(_POLL_S)

        violations = faults.violations(box, _RUN, stream_file.read_text())
        if box.sql("SELECT count(*) FROM jobs") != [(jobs,)]:
            violations.append("a killed producer left no job")
        print(f"{jobs} jobs, {injected} faults, {time.monotonic() - started:.0f} s.")
        if violations:
            raise SystemExit(f"It is not true that: {'; '.join(violations)}.")
        print("Every invariant holds.")


def _random_rows(rng: random.Random, count: int) -> Iterator[dict[str, Any]]:
    for _ in range(count):
        prompt = [rng.randrange(256) for _ in range(8)]
        yield {"prompt": prompt, "max_tokens": rng.randint(1, 64), "n": rng.choice([1, 1, 2])}


if __name__ == "__main__":
    typer.run(main)
