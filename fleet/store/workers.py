"""The workers that are alive."""

from dataclasses import asdict, dataclass

from sqlalchemy import text

from fleet.store.database import Database
from fleet.store.tickets import LEASE_S

_BEAT = text("""
    INSERT INTO workers (name, model, pid, device, ready, seen_at)
    VALUES (:name, :model, :pid, :device, :ready, now())
    ON CONFLICT (name) DO UPDATE SET
        model = excluded.model, device = excluded.device, ready = excluded.ready, seen_at = now()
""")

_LEAVE = text("DELETE FROM workers WHERE name = :name OR seen_at < now() - interval '1 day'")

_LIVE = text(f"""
    SELECT name, model, pid, device, ready FROM workers WHERE seen_at > now() - interval '{LEASE_S}s' ORDER BY name
""")


@dataclass(frozen=True, slots=True)
class Worker:
    name: str
    model: str
    pid: int
    device: str | None = None
    ready: bool = False


def beat(db: Database, worker: Worker) -> None:
    with db.transaction() as connection:
        connection.execute(_BEAT, asdict(worker))


def leave(db: Database, worker: Worker) -> None:
    with db.transaction() as connection:
        connection.execute(_LEAVE, {"name": worker.name})


def live_workers(db: Database) -> list[Worker]:
    with db.transaction() as connection:
        return [Worker(*row) for row in connection.execute(_LIVE)]
