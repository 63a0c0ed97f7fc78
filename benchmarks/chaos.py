"""Random faults during one run on a tiny model, and then the invariants."""

import random
import signal
import subprocess
import time
from collections import Counter
from contextlib import suppress

import psutil
import typer

from benchmarks import faults
from benchmarks.sandbox import Sandbox, sandbox, until
from benchmarks.synthetic import save_tiny
from fleet.store.workers import LEASE_S
from fleet.streams.frames import channel

_RUN = "chaos"
_FAULTS = (
    *("kill_worker", "stop_worker", "freeze_worker", "kill_engine", "hang_engine", "kill_producer"),
    *("flush_redis", "restart_redis", "restart_postgres", "pause_run", "kill_everything"),
)


class Chaos:
    def __init__(self, box: Sandbox, model: str, rng: random.Random) -> None:
        self._box, self._model, self._rng = box, model, rng
        self._workers: list[subprocess.Popen[str]] = []
        self.spared: list[int] = []

    def keep_two_workers(self) -> None:
        self._workers = [worker for worker in self._workers if worker.poll() is None]
        self._workers += [
            self._box.start_logged("worker", "start", "-m", self._model) for _ in range(2 - len(self._workers))
        ]

    def kill_worker(self) -> None:
        self._victim().kill()

    def stop_worker(self) -> None:
        self._victim().terminate()

    def freeze_worker(self) -> None:
        victim = self._victim()
        victim.suspend()
        time.sleep(LEASE_S + 3)
        victim.resume()

    def kill_engine(self) -> None:
        self._signal_engine(signal.SIGKILL)

    def hang_engine(self) -> None:
        self._signal_engine(signal.SIGSTOP)

    def kill_producer(self) -> None:
        file = self._box.write(({"prompt": f"{i} " * 30_000} for i in range(300)), "doomed.jsonl")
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
        faults.kill_everything(self._box, self.spared)
        self._box.run("fleet", "up")

    def _victim(self) -> psutil.Process:
        """A worker that holds jobs, if any does."""
        busy = {row[0] for row in self._box.sql("SELECT pid FROM workers JOIN chunks ON worker = name")}
        pids = [worker.pid for worker in self._workers]
        return psutil.Process(self._rng.choice([pid for pid in pids if pid in busy] or pids))

    def _signal_engine(self, number: int) -> None:
        for engine in self._victim().children():
            engine.send_signal(number)


def main(seed: int = 0, jobs: int = 20_000) -> None:
    rng = random.Random(seed)
    with sandbox(THREADS="1", STALL_TIMEOUT="5s") as box:
        box.run("fleet", "up")
        model = save_tiny(box.folder / "model")
        rows = (
            {
                "prompt": [rng.randrange(256) for _ in range(8)],
                "max_tokens": rng.randint(1, 64),
                "n": rng.choice([1, 1, 2]),
            }
            for _ in range(jobs)
        )
        box.enqueue(rows, "-m", model, "--name", _RUN, "--ignore-eos")
        chaos, done, started = Chaos(box, model, rng), Counter[str](), time.monotonic()
        with (box.folder / "stream.jsonl").open("w") as output:
            reader = box.start("producer", "stream", _RUN, "--json", stdout=output, stderr=subprocess.DEVNULL)
        chaos.spared.append(reader.pid)
        stalled = box.redis().pubsub()
        stalled.subscribe(channel(_RUN))

        # Each kind of fault comes once, and a few twice, at even steps through the run.
        plan = [*_FAULTS, *rng.sample(_FAULTS, 3)]
        rng.shuffle(plan)
        while reader.poll() is None:
            chaos.keep_two_workers()
            finished = box.sql("SELECT coalesce(sum(jobs), 0) FROM usage")[0][0]
            if done.total() < len(plan) and jobs > finished > jobs * (done.total() + 1) / (len(plan) + 3):
                fault = plan[done.total()]
                print(f"{time.monotonic() - started:4.0f} s, {finished:6} jobs: {fault}", flush=True)
                with suppress(psutil.NoSuchProcess):
                    getattr(chaos, fault)()
                done[fault] += 1
            time.sleep(0.2)
        broken = faults.violations(box, _RUN, (box.folder / "stream.jsonl").read_text())
        if box.sql("SELECT count(*) FROM jobs") != [(jobs,)]:
            broken.append("a killed producer left no job")
        print(f"{jobs} jobs, {done.total()} faults, {time.monotonic() - started:.0f} s.")
        if broken:
            raise SystemExit(f"It is not true that: {'; '.join(broken)}.")
        print("Every invariant holds.")


if __name__ == "__main__":
    typer.run(main)
