"""A worker's hold on a chunk: claiming it, and every write made under it."""

import json
from dataclasses import dataclass

from sqlalchemy import text

from engine.results import Snapshot
from fleet.jobs import Job, Request, load_snapshot
from fleet.json_text import fields_of, to_json
from fleet.outcomes import Outcome
from fleet.store.database import Database
from fleet.store.results import insert_results
from fleet.store.tickets import LEASE_S

_CLAIM = text(f"""
    UPDATE chunks SET state = 'leased', worker = :worker, attempt = attempt + 1,
                      expires_at = now() + interval '{LEASE_S}s'
    FROM runs
    WHERE chunks.id = :chunk AND epoch = :epoch AND state = 'queued' AND runs.id = run_id AND model = :model
    RETURNING attempt, run_id, name, timeout_s, numbers
""")

_JOBS = text("""
    SELECT number, custom_id, seed, request, snapshot FROM jobs LEFT JOIN snapshots USING (run_id, number)
    WHERE run_id = :run AND number = ANY(:numbers) ORDER BY array_position(:numbers, number)
""")

# The fence. Locks are taken in id order, and the feeder skips locked rows, so nothing deadlocks.
_STILL_HELD = text("""
    SELECT id, epoch FROM chunks
    JOIN unnest(CAST(:ids AS bigint[]), CAST(:epochs AS int[])) AS held (id, epoch) USING (id, epoch)
    WHERE state = 'leased' ORDER BY id FOR UPDATE OF chunks
""")

_RENEW = text(f"""
    UPDATE chunks SET numbers = :numbers, open_tokens = :open_tokens, expires_at = now() + interval '{LEASE_S}s'
    WHERE id = :chunk
""")

_HAND_BACK = text("""
    UPDATE chunks SET numbers = :numbers, open_tokens = 0, state = 'pending', worker = NULL, expires_at = NULL
    WHERE id = :chunk
""")

_DELETE = text("DELETE FROM chunks WHERE id = :chunk")

_SAVE_SNAPSHOT = text("""
    INSERT INTO snapshots (run_id, number, snapshot) VALUES (:run, :number, :snapshot)
    ON CONFLICT (run_id, number) DO UPDATE SET snapshot = excluded.snapshot
""")


@dataclass(frozen=True, slots=True)
class Lease:
    chunk: int
    epoch: int
    attempt: int
    run_id: int
    run: str
    timeout_s: float | None


@dataclass(frozen=True, slots=True)
class Entry:
    """What a worker has to say of one chunk."""

    lease: Lease
    outcomes: dict[int, Outcome]
    snapshots: dict[int, Snapshot]
    remaining: list[int]
    """The jobs that have no outcome, here or in an earlier entry."""
    open_tokens: int
    release: bool
    """Whether the worker is done with the chunk. Remaining jobs are then handed back."""


def claim(db: Database, worker: str, model: str, chunk: int, epoch: int) -> tuple[Lease, list[Job]] | None:
    """Take the chunk, unless the ticket is an old or a repeated one."""
    with db.transaction() as connection:
        row = connection.execute(_CLAIM, {"worker": worker, "model": model, "chunk": chunk, "epoch": epoch}).first()
        if row is None:
            return None
        rows = connection.execute(_JOBS, {"run": row.run_id, "numbers": row.numbers}).all()
    jobs = [
        Job(number, json.loads(custom_id), seed, Request.loads(request), load_snapshot(saved) if saved else None)
        for number, custom_id, seed, request, saved in rows
    ]
    return Lease(chunk, epoch, row.attempt, row.run_id, row.name, row.timeout_s), jobs


def settle(db: Database, worker: str, entries: list[Entry]) -> set[Lease]:
    """Write the entries whose leases still stand, and return those leases. It is safe to repeat."""
    leases = {"ids": [e.lease.chunk for e in entries], "epochs": [e.lease.epoch for e in entries]}
    with db.transaction() as connection:
        held = {tuple(row) for row in connection.execute(_STILL_HELD, leases)}
        entries = [e for e in entries if (e.lease.chunk, e.lease.epoch) in held]
        insert_results(
            connection,
            worker,
            [(e.lease.run_id, number, outcome) for e in entries for number, outcome in e.outcomes.items()],
        )
        if snapshots := [
            {"run": e.lease.run_id, "number": number, "snapshot": to_json(fields_of(snapshot))}
            for e in entries
            for number, snapshot in e.snapshots.items()
        ]:
            connection.execute(_SAVE_SNAPSHOT, snapshots)
        for statement in (_RENEW, _HAND_BACK, _DELETE):
            if changes := [
                {"chunk": e.lease.chunk, "numbers": e.remaining, "open_tokens": e.open_tokens}
                for e in entries
                if statement is (_DELETE if not e.remaining else _HAND_BACK if e.release else _RENEW)
            ]:
                connection.execute(statement, changes)
    return {e.lease for e in entries}
