"""The workers that are alive."""

from dataclasses import asdict, dataclass

from fleet.store.database import Database

LEASE_S = 8
"""How long a lease, a ticket or a worker's heartbeat counts without being renewed."""
LIVE_WORKER = f"seen_at > now() - interval '{LEASE_S}s'"

_BEAT = """
    INSERT INTO workers (name, model, pid, device, ready, hungry, seen_at)
    VALUES (%(name)s, %(model)s, %(pid)s, %(device)s, %(ready)s, %(hungry)s, now())
    ON CONFLICT (name) DO UPDATE SET model = excluded.model, device = excluded.device, ready = excluded.ready,
        hungry = excluded.hungry, seen_at = now()
"""
_LEAVE = "DELETE FROM workers WHERE name = %(name)s OR seen_at < now() - interval '1 day'"
_LIVE = f"SELECT name, model, pid, device, ready, hungry FROM workers WHERE {LIVE_WORKER} ORDER BY name"


@dataclass(frozen=True, slots=True)
class Worker:
    name: str
    model: str
    pid: int
    device: str | None = None
    ready: bool = False
    hungry: bool = False
    """Its batch is less than half full, and it has nothing to add."""


def beat(db: Database, worker: Worker) -> None:
    db.rows(_BEAT, **asdict(worker))


def leave(db: Database, worker: Worker) -> None:
    db.rows(_LEAVE, name=worker.name)


def live_workers(db: Database) -> list[Worker]:
    return [Worker(*row) for row in db.rows(_LIVE)]
