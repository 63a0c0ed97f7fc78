"""The fleet at a glance: its workers, its open runs, and what is wrong."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from fleet.store.database import Database
from fleet.store.runs import Progress, models_kept_waiting, open_runs
from fleet.store.workers import Worker, live_workers

Table = list[tuple[object, ...]]

_STARVED_S = 3
_FULL_CACHE = 0.9
_DOING = {
    "loading": "is loading its model.",
    "reloading": "is finishing its jobs, and then changes its weights.",
    "draining": "is draining: it hands its jobs back and stops.",
    "restarting": "is starting a new engine.",
    "stuck": "is stuck.",
    "unfit": "takes no work, since it cannot load the fleet's weights.",
}


@dataclass(frozen=True, slots=True)
class Overview:
    workers: list[Worker]
    runs: list[Progress]
    kept_waiting: set[str]

    @classmethod
    def read(cls, db: Database) -> Self:
        return cls(live_workers(db), open_runs(db), models_kept_waiting(db, _STARVED_S))

    def problems(self) -> Iterator[str]:
        served = {worker.model for worker in self.workers}
        for each in self.runs:
            name, model = each.run.name, each.run.model
            if each.halted:
                yield f"{name} paused itself, since its first jobs failed. `producer status {name}` tells why."
            elif each.run_state == "active" and model not in served:
                yield f"No worker serves {model}, so {name} waits. Start one: fleet up -m {shlex.quote(model)}"
        for worker in self.workers:
            batch = f"{worker.running} of {worker.max_sequences} sequences"
            if worker.state != "ready":
                yield f"{worker.name} {_DOING[worker.state]} {worker.trouble or ''}".rstrip()
            elif worker.hungry and worker.model in self.kept_waiting:
                yield f"{worker.name} is starved: it runs {batch} while jobs wait. Check Redis, and the worker's log."
            elif worker.waiting and worker.running < worker.max_sequences and worker.kv_use >= _FULL_CACHE:
                yield f"{worker.name} runs only {batch}, since its KV cache is full. Give it more with --kv-cache."

    def worker_table(self) -> Table:
        if not self.workers:
            return [("No workers; `fleet up -m MODEL` starts them.",)]
        rows: Table = [("Worker", "Model", "Device", "State", "Batch", "Waiting", "KV", "Hits", "Tokens/s")]
        for w in self.workers:
            state = "idle" if w.ready and not (w.running or w.waiting) else w.state
            load = (f"{w.running}/{w.max_sequences}", w.waiting, f"{w.kv_use:.0%}", f"{w.prefix_hit_rate:.0%}")
            rows.append((w.name, w.model, w.device or "-", state, *load, f"{w.tokens_per_second:,.0f}"))
        if len(self.workers) > 1:
            rows.append(("All", *[""] * 7, f"{sum(w.tokens_per_second for w in self.workers):,.0f}"))
        return rows

    def run_table(self) -> Table:
        if not self.runs:
            return [("No run has jobs to do.",)]
        rows: Table = [("Run", "Model", "State", "Done", "Running", "Queued", "Failed")]
        for each in self.runs:
            counts = (f"{each.counts[status]:,}" for status in ("running", "queued", "failed"))
            rows.append((each.run.name, each.run.model, each.state, f"{each.finished:,}/{each.run.total:,}", *counts))
        return rows
