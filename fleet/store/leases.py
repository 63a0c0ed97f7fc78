"""A worker's hold on a chunk: claiming it, and every write made under it."""

import json
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, text

from engine.results import Result, Snapshot
from fleet.protocol.jobs import Job, Request, load_snapshot
from fleet.protocol.json_text import to_json
from fleet.protocol.results import dump_result
from fleet.store.database import Database
from fleet.store.results import JobResult, insert_results
from fleet.store.runs import RUN_STATE, RunState
from fleet.store.workers import EXPIRY, STALL_S

_CLAIM = text(f"""
    UPDATE chunks SET state = 'leased', worker = :worker, attempt = attempt + 1,
                      expires_at = {EXPIRY}
    FROM runs WHERE chunks.id = :chunk AND epoch = :epoch AND chunks.state = 'queued'
        AND runs.id = run_id AND model = :model AND {RUN_STATE} = 'active'
    RETURNING attempt, run_id, name, timeout_s, crashes, recovered, chunks.round,
        extract(epoch FROM now() - chunks.created_at)::float, numbers, cancelled
""")

_JOBS = text("""
    SELECT number, custom_id, seed, request, snapshot FROM jobs LEFT JOIN snapshots USING (run_id, number)
    WHERE run_id = :run AND number = ANY(:numbers) ORDER BY array_position(:numbers, number)
""")

# The fence. Locks are taken in id order, and the feeder skips locked rows, so nothing deadlocks.
_STILL_HELD = text(f"""
    SELECT chunks.id, epoch, {RUN_STATE}, cancelled FROM chunks
    JOIN unnest(CAST(:ids AS bigint[]), CAST(:epochs AS int[])) AS held (id, epoch) USING (id, epoch)
    JOIN runs ON runs.id = run_id
    WHERE chunks.state = 'leased' AND runs.state <> 'deleted' ORDER BY chunks.id FOR UPDATE OF chunks
""")

# If this is a repeat, the jobs have left the chunk already.
_SPLIT_OFF = text("""
    INSERT INTO chunks (run_id, numbers, attempt, crashes, cancelled, round)
    SELECT run_id, :numbers, attempt, :crashes, cancelled, round FROM chunks
    WHERE id = :chunk AND numbers @> CAST(:numbers AS int[])
""")

_RENEW = text(f"""
    UPDATE chunks SET numbers = :numbers, open_tokens = :open_tokens, recovered = false,
                      expires_at = {EXPIRY}
    WHERE id = :chunk
""")

_HAND_BACK = text("""
    UPDATE chunks SET numbers = :numbers, crashes = :crashes, open_tokens = 0, state = 'pending', worker = NULL,
                      recovered = false
    WHERE id = :chunk
""")

_ADD_TIME = text("""
    INSERT INTO stints (run_id, worker, day, setup, seconds, has_results)
    VALUES (:run, :worker, (now() AT TIME ZONE 'UTC')::date, :setup, :seconds, :has_results)
    ON CONFLICT (run_id, worker, day, setup) DO UPDATE SET
        seconds = stints.seconds + excluded.seconds, has_results = stints.has_results OR excluded.has_results
""")

_DELETE = text("DELETE FROM chunks WHERE id = ANY(:chunks)")

_SAVE_SNAPSHOT = text("""
    INSERT INTO snapshots (run_id, number, snapshot, partial) VALUES (:run, :number, :snapshot, :partial)
    ON CONFLICT (run_id, number) DO UPDATE SET snapshot = excluded.snapshot, partial = excluded.partial
""")


@dataclass(frozen=True, slots=True)
class Lease:
    chunk: int
    epoch: int
    attempt: int
    run_id: int
    run: str
    timeout_s: float | None
    crashes: int
    recovered: bool
    round: int
    waited_s: float


@dataclass(frozen=True, slots=True)
class ControlMessage:
    """What the user wants of a chunk's owner."""

    run_state: RunState
    cancelled: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class LeaseUpdate:
    """What a worker has to say of one chunk. Each job without a stored result is in one of the first three."""

    lease: Lease
    outcomes: dict[int, Result]
    kept: list[int]
    returned: list[list[int]] = field(default_factory=list)
    """Jobs for another worker. Each list becomes a chunk."""
    snapshots: dict[int, tuple[Snapshot, Result]] = field(default_factory=dict)
    """For returned jobs: how to go on, and the result if they never do."""
    crashes: int = 0
    open_tokens: int = 0
    seconds: float = 0.0
    """Its share of the worker's time since its last entry."""
    setup: str = "{}"


def claim(
    db: Database, worker: str, model: str, chunk: int, epoch: int
) -> tuple[Lease, list[Job], ControlMessage] | None:
    """Take the chunk, unless the ticket is an old or a repeated one, or its run has stopped."""
    with db.transaction(stall_s=STALL_S) as connection:
        row = connection.execute(_CLAIM, {"worker": worker, "model": model, "chunk": chunk, "epoch": epoch}).first()
        if row is None:
            return None
        rows = connection.execute(_JOBS, {"run": row.run_id, "numbers": row.numbers}).all()
    jobs = [
        Job(number, json.loads(custom_id), seed, Request.loads(request), load_snapshot(saved) if saved else None)
        for number, custom_id, seed, request, saved in rows
    ]
    return Lease(chunk, epoch, *row[:-2]), jobs, ControlMessage("active", tuple(row.cancelled))


def settle(db: Database, worker: str, entries: list[LeaseUpdate]) -> dict[Lease, ControlMessage]:
    """Write the entries whose leases still stand, and return the orders for those. It is safe to repeat."""
    leases = {"ids": [e.lease.chunk for e in entries], "epochs": [e.lease.epoch for e in entries]}
    with db.transaction(stall_s=STALL_S) as connection:
        rows = connection.execute(_STILL_HELD, leases)
        held = {(chunk, epoch): ControlMessage(state, tuple(cancelled)) for chunk, epoch, state, cancelled in rows}
        entries = [e for e in entries if (e.lease.chunk, e.lease.epoch) in held]
        results = [
            JobResult(e.lease.run_id, n, e.lease.round, outcome) for e in entries for n, outcome in e.outcomes.items()
        ]
        insert_results(connection, worker, results)
        _add_time(connection, worker, entries)
        for entry in entries:
            if entry.returned:
                _give_back(connection, entry)
        renewals = [
            {"chunk": e.lease.chunk, "numbers": e.kept, "open_tokens": e.open_tokens} for e in entries if e.kept
        ]
        if renewals:
            connection.execute(_RENEW, renewals)
        if finished := [e.lease.chunk for e in entries if not (e.kept or e.returned)]:
            connection.execute(_DELETE, {"chunks": finished})
    return {e.lease: held[e.lease.chunk, e.lease.epoch] for e in entries}


def _add_time(connection: Connection, worker: str, entries: list[LeaseUpdate]) -> None:
    stints: dict[tuple[int, str], dict[str, Any]] = {}
    for entry in entries:
        empty = {"run": entry.lease.run_id, "worker": worker, "setup": entry.setup, "seconds": 0, "has_results": False}
        stint = stints.setdefault((entry.lease.run_id, entry.setup), empty)
        stint["seconds"] += entry.seconds
        stint["has_results"] |= any(outcome.usage.completion_tokens for outcome in entry.outcomes.values())
    if stints:
        connection.execute(_ADD_TIME, list(stints.values()))


def _give_back(connection: Connection, entry: LeaseUpdate) -> None:
    if saved := [
        {"run": entry.lease.run_id, "number": n, "snapshot": to_json(snapshot), "partial": dump_result(partial)}
        for n, (snapshot, partial) in entry.snapshots.items()
    ]:
        connection.execute(_SAVE_SNAPSHOT, saved)
    parts = [{"chunk": entry.lease.chunk, "numbers": numbers, "crashes": entry.crashes} for numbers in entry.returned]
    if others := parts if entry.kept else parts[1:]:
        connection.execute(_SPLIT_OFF, others)
    if not entry.kept:
        connection.execute(_HAND_BACK, parts[0])
