"""The workers that are alive."""

import json
import socket
from dataclasses import asdict, dataclass
from typing import Literal

from fleet.store.database import Database

LEASE_S = 8
"""How long a lease, a ticket or a worker's heartbeat counts without being renewed."""
EXPIRY = f"now() + interval '{LEASE_S}s'"
STALL_S = 5
"""How long a worker may sit in a transaction, holding locks."""
LIVE_WORKER = f"seen_at > now() - interval '{LEASE_S}s'"

State = Literal["loading", "ready", "reloading", "draining", "restarting", "stuck", "unfit"]
"""An unfit worker cannot load the weights that the fleet serves."""

_COLUMNS = ("name", "model", "pid", "device", "ready", "hungry")
_BEAT = """
    INSERT INTO workers (name, model, pid, device, ready, hungry, figures, seen_at)
    VALUES (%(name)s, %(model)s, %(pid)s, %(device)s, %(ready)s, %(hungry)s, %(figures)s, now())
    ON CONFLICT (name) DO UPDATE SET model = excluded.model, device = excluded.device, ready = excluded.ready,
        hungry = excluded.hungry, figures = excluded.figures, seen_at = now()
"""
_LEAVE = "DELETE FROM workers WHERE name = %(name)s OR seen_at < now() - interval '1 day'"
_LIVE = f"SELECT {', '.join(_COLUMNS)}, figures FROM workers WHERE {LIVE_WORKER} ORDER BY name"


@dataclass(frozen=True, slots=True)
class Worker:
    name: str
    model: str
    pid: int
    device: str | None = None
    ready: bool = False
    hungry: bool = False
    """Its batch is less than half full, and it has nothing to add."""
    state: State = "loading"
    trouble: str | None = None
    metrics_url: str | None = None
    revision: str | None = None
    tried: int = 0
    """The number of the reload that it serves, or if it is unfit, of the one that it cannot load."""
    running: int = 0
    waiting: int = 0
    max_sequences: int = 0
    kv_use: float = 0.0
    prefix_hit_rate: float = 0.0
    tokens_per_second: float = 0.0


def worker_name(pid: int) -> str:
    """Of the worker with this process id on this machine."""
    return f"worker-{pid}@{socket.gethostname()}"


def beat(db: Database, worker: Worker) -> None:
    figures = asdict(worker)
    columns = {name: figures.pop(name) for name in _COLUMNS}
    db.rows(_BEAT, **columns, figures=json.dumps(figures))


def leave(db: Database, worker: Worker) -> None:
    db.rows(_LEAVE, name=worker.name)


def live_workers(db: Database, model: str | None = None) -> list[Worker]:
    workers = (Worker(*columns, **json.loads(figures)) for *columns, figures in db.rows(_LIVE))
    return [worker for worker in workers if model in (None, worker.model)]


def served_models(db: Database) -> list[str]:
    return sorted({worker.model for worker in live_workers(db)})
