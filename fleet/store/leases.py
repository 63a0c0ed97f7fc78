"""A worker's lease on a chunk of jobs: claiming it, and every write that the worker makes under it.

A chunk's epoch rises with each ticket that is issued for it. A write counts only if the chunk is still leased at the
epoch that the worker claimed, so a worker that was frozen and has lost its lease can change nothing.
"""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import Connection, text

from engine.results import Result, Snapshot
from fleet.protocol.jobs import Job, Request, load_snapshot
from fleet.protocol.json_text import to_json
from fleet.protocol.results import dump_result
from fleet.store.database import Database
from fleet.store.results import JobResult, insert_results
from fleet.store.run_weights import MAY_TAKE_RUN
from fleet.store.runs import RUN_STATE, RunState
from fleet.store.workers import LEASE_EXPIRY, STALL_S

# queued -> leased. It matches no row if the ticket is outdated or repeated, if the run is for another model
# or other weights, or if the run is not active.
_CLAIM_CHUNK = text(f"""
    UPDATE chunks SET state = 'leased', worker = :worker, attempt = attempt + 1, expires_at = {LEASE_EXPIRY}
    FROM runs WHERE chunks.id = :chunk AND epoch = :epoch AND chunks.state = 'queued'
        AND runs.id = run_id AND model = :model AND {RUN_STATE} = 'active' AND {MAY_TAKE_RUN}
    RETURNING attempt, run_id, name, timeout_s, crashes, recovered, chunks.round,
        extract(epoch FROM now() - chunks.created_at)::float AS waited_s, numbers, cancelled
""")

_JOBS_OF_CHUNK = text("""
    SELECT number, custom_id, seed, request, snapshot FROM jobs LEFT JOIN snapshots USING (run_id, number)
    WHERE run_id = :run AND number = ANY(:numbers) ORDER BY array_position(:numbers, number)
""")

# This is the fence for all the statements below, which are run only for the chunks that it returns and locks.
# Locks are taken in the order of the ids, and `tickets.py` skips locked rows, so nothing deadlocks.
_LOCK_CHUNKS_STILL_HELD = text(f"""
    SELECT chunks.id, epoch, {RUN_STATE}, cancelled FROM chunks
    JOIN unnest(CAST(:ids AS bigint[]), CAST(:epochs AS int[])) AS held (id, epoch) USING (id, epoch)
    JOIN runs ON runs.id = run_id
    WHERE chunks.state = 'leased' AND runs.state <> 'deleted' ORDER BY chunks.id FOR UPDATE OF chunks
""")

# leased -> leased. The chunk keeps only the jobs that the worker goes on with.
_RENEW_LEASE = text(f"""
    UPDATE chunks SET numbers = :numbers, open_tokens = :open_tokens, recovered = false, expires_at = {LEASE_EXPIRY}
    WHERE id = :chunk
""")

# leased -> pending. The chunk waits for a new ticket, with the jobs that the worker gives up.
_HAND_BACK_CHUNK = text("""
    UPDATE chunks SET numbers = :numbers, crashes = :crashes, open_tokens = 0, state = 'pending', worker = NULL,
                      recovered = false
    WHERE id = :chunk
""")

# Some of a chunk's jobs become a new, pending chunk. If the write is a repeat, they have left the old chunk already,
# and the last condition keeps them from being queued twice.
_SPLIT_OFF_CHUNK = text("""
    INSERT INTO chunks (run_id, numbers, attempt, crashes, cancelled, round)
    SELECT run_id, :numbers, attempt, :crashes, cancelled, round FROM chunks
    WHERE id = :chunk AND numbers @> CAST(:numbers AS int[])
""")

# leased -> deleted. Every job of these chunks has its result.
_DELETE_FINISHED_CHUNKS = text("DELETE FROM chunks WHERE id = ANY(:chunks)")

# A job that is handed back a second time replaces its earlier snapshot.
_SAVE_SNAPSHOT = text("""
    INSERT INTO snapshots (run_id, number, snapshot, partial) VALUES (:run, :number, :snapshot, :partial)
    ON CONFLICT (run_id, number) DO UPDATE SET snapshot = excluded.snapshot, partial = excluded.partial
""")

# Each worker adds to rows of its own, so none waits for another.
_ADD_WORKER_TIME = text("""
    INSERT INTO stints (run_id, worker, day, setup, seconds, has_results)
    VALUES (:run, :worker, (now() AT TIME ZONE 'UTC')::date, :setup, :seconds, :has_results)
    ON CONFLICT (run_id, worker, day, setup) DO UPDATE SET
        seconds = stints.seconds + excluded.seconds, has_results = stints.has_results OR excluded.has_results
""")


@dataclass(frozen=True, slots=True)
class Lease:
    """A worker's right to run the jobs of one chunk, and to store their results."""

    chunk: int
    epoch: int
    attempt: int
    """How often the chunk has been claimed, including this time."""
    run_id: int
    run: str
    """The run's name."""
    timeout_s: float | None
    crashes: int
    """How many engines have crashed while they held these jobs."""
    urgent: bool
    """Whether the chunk goes first, as a dead worker's or a session's does. Its column is called `recovered`."""
    round: int
    """The run's retry round that the jobs belong to."""
    waited_s: float
    """The time from the chunk's creation to this claim."""


@dataclass(frozen=True, slots=True)
class ControlMessage:
    """What the user wants of a lease holder: the state of the run, and the numbers of the jobs to cancel."""

    run_state: RunState
    cancelled: tuple[int, ...]


class Claim(NamedTuple):
    """What a worker gets for a valid ticket."""

    lease: Lease
    jobs: list[Job]
    control: ControlMessage


@dataclass(frozen=True, slots=True)
class LeaseUpdate:
    """A worker's report on one chunk. Each job without a stored result is in `results`, `kept` or `returned`."""

    lease: Lease
    results: dict[int, Result]
    """The new results, by job number."""
    kept: list[int]
    """The jobs that the worker goes on with."""
    returned: list[list[int]] = field(default_factory=list)
    """The jobs that it hands back for another worker. Each list becomes a chunk."""
    snapshots: dict[int, tuple[Snapshot, Result]] = field(default_factory=dict)
    """For jobs that are handed back: the snapshot to go on from, and the result to use if they never go on."""
    crashes: int = 0
    """The count of crashes for the chunks that are handed back."""
    open_tokens: int = 0
    """The tokens that the kept jobs have generated so far."""
    seconds: float = 0.0
    """The chunk's share of the worker's time since its last update."""
    setup: str = "{}"
    """What the worker generates with, as JSON: the revision, the dtype, the chat template and the model's defaults."""


@dataclass(slots=True)
class _WorkerTime:
    seconds: float = 0.0
    has_results: bool = False


def claim(db: Database, worker: str, model: str, chunk: int, epoch: int, weights: str | None = None) -> Claim | None:
    """Lease a ticket's chunk. Return None if the ticket is outdated or repeated, or its run has stopped.

    With `weights`, which are those that the worker has loaded, it also returns None for a run of any others.
    """
    with db.transaction(stall_s=STALL_S) as connection:
        ticket = {"worker": worker, "model": model, "chunk": chunk, "epoch": epoch, "weights": weights}
        claimed = connection.execute(_CLAIM_CHUNK, ticket).first()
        if claimed is None:
            return None
        job_rows = connection.execute(_JOBS_OF_CHUNK, {"run": claimed.run_id, "numbers": claimed.numbers}).all()
    lease = Lease(
        chunk=chunk,
        epoch=epoch,
        attempt=claimed.attempt,
        run_id=claimed.run_id,
        run=claimed.name,
        timeout_s=claimed.timeout_s,
        crashes=claimed.crashes,
        urgent=claimed.recovered,
        round=claimed.round,
        waited_s=claimed.waited_s,
    )
    jobs = []
    for number, custom_id_json, seed, request_json, snapshot_json in job_rows:
        snapshot = load_snapshot(snapshot_json) if snapshot_json else None
        jobs.append(Job(number, json.loads(custom_id_json), seed, Request.loads(request_json), snapshot))
    return Claim(lease, jobs, ControlMessage("active", tuple(claimed.cancelled)))


def write_updates(db: Database, worker: str, updates: list[LeaseUpdate]) -> dict[Lease, ControlMessage]:
    """Store results, renew leases and hand jobs back, in one transaction that is safe to repeat.

    It returns a control message for each lease that the worker still held. Updates for other leases are dropped.
    """
    with db.transaction(stall_s=STALL_S) as connection:
        controls = _lock_leases_still_held(connection, [update.lease for update in updates])
        valid_updates = [update for update in updates if update.lease in controls]
        _store_results(connection, worker, valid_updates)
        _add_worker_time(connection, worker, valid_updates)
        for update in valid_updates:
            if update.returned:
                _save_snapshots(connection, update)
                _hand_back_jobs(connection, update)
        _renew_leases(connection, valid_updates)
        _delete_finished_chunks(connection, valid_updates)
    return controls


def _lock_leases_still_held(connection: Connection, leases: list[Lease]) -> dict[Lease, ControlMessage]:
    by_chunk_and_epoch = {(lease.chunk, lease.epoch): lease for lease in leases}
    parameters = {"ids": [lease.chunk for lease in leases], "epochs": [lease.epoch for lease in leases]}
    controls = {}
    for chunk, epoch, run_state, cancelled in connection.execute(_LOCK_CHUNKS_STILL_HELD, parameters):
        lease = by_chunk_and_epoch[chunk, epoch]
        controls[lease] = ControlMessage(run_state, tuple(cancelled))
    return controls


def _store_results(connection: Connection, worker: str, updates: list[LeaseUpdate]) -> None:
    results = []
    for update in updates:
        for number, result in update.results.items():
            results.append(JobResult(update.lease.run_id, number, update.lease.round, result))
    insert_results(connection, worker, results)


def _add_worker_time(connection: Connection, worker: str, updates: list[LeaseUpdate]) -> None:
    by_run_and_setup: defaultdict[tuple[int, str], _WorkerTime] = defaultdict(_WorkerTime)
    for update in updates:
        spent = by_run_and_setup[update.lease.run_id, update.setup]
        spent.seconds += update.seconds
        if any(result.usage.completion_tokens for result in update.results.values()):
            spent.has_results = True
    rows = [
        {"run": run_id, "worker": worker, "setup": setup, "seconds": spent.seconds, "has_results": spent.has_results}
        for (run_id, setup), spent in by_run_and_setup.items()
    ]
    if rows:
        connection.execute(_ADD_WORKER_TIME, rows)


def _save_snapshots(connection: Connection, update: LeaseUpdate) -> None:
    rows = [
        {"run": update.lease.run_id, "number": number, "snapshot": to_json(snapshot), "partial": dump_result(partial)}
        for number, (snapshot, partial) in update.snapshots.items()
    ]
    if rows:
        connection.execute(_SAVE_SNAPSHOT, rows)


def _hand_back_jobs(connection: Connection, update: LeaseUpdate) -> None:
    """Make a pending chunk of each list of returned jobs. If no job is kept, the old chunk serves for the first."""
    parts = [{"chunk": update.lease.chunk, "numbers": jobs, "crashes": update.crashes} for jobs in update.returned]
    if update.kept:
        connection.execute(_SPLIT_OFF_CHUNK, parts)
        return
    first, *others = parts
    if others:
        connection.execute(_SPLIT_OFF_CHUNK, others)
    connection.execute(_HAND_BACK_CHUNK, first)


def _renew_leases(connection: Connection, updates: list[LeaseUpdate]) -> None:
    rows = [
        {"chunk": update.lease.chunk, "numbers": update.kept, "open_tokens": update.open_tokens}
        for update in updates
        if update.kept
    ]
    if rows:
        connection.execute(_RENEW_LEASE, rows)


def _delete_finished_chunks(connection: Connection, updates: list[LeaseUpdate]) -> None:
    finished = [update.lease.chunk for update in updates if not update.kept and not update.returned]
    if finished:
        connection.execute(_DELETE_FINISHED_CHUNKS, {"chunks": finished})
