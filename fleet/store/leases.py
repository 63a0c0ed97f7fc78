"""A worker's lease on a chunk of jobs: claiming it, and every write that the worker makes under it.

A chunk's epoch rises with each ticket that is issued for it. A write counts only if the chunk is still leased at the
epoch that the worker claimed, so a worker that was frozen and has lost its lease can change nothing.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Connection, TextClause, text

from engine.results import Result, Snapshot
from fleet.protocol.jobs import Job, UnrunnableJob
from fleet.store.chunk_jobs import read_jobs
from fleet.store.database import Database
from fleet.store.payload import Payload
from fleet.store.results import JobResult
from fleet.store.run_weights import MAY_TAKE_RUN
from fleet.store.runs import RUN_STATE, RunState
from fleet.store.workers import LEASE_EXPIRY, STALL_S

LOSSES_TO_RUN_ALONE = 2
"""A chunk that has lost this many leases may be what kills its workers. See `worker/leases/poison_jobs.py`."""

_SLOWEST_BYTES_PER_S = 1_000_000
"""Postgres counts a transaction as idle while a statement is still arriving, so a large write gets more time."""

# queued -> leased. It matches no row if the ticket is outdated or repeated, if the run is for another model
# or other weights, or if the run is not active.
# A dead worker can report nothing, so the lease counts as lost from the start, until the chunk is handed back.
_CLAIM_CHUNK = text(f"""
    UPDATE chunks SET state = 'leased', worker = :worker, attempt = attempt + 1, expires_at = {LEASE_EXPIRY},
        losses = CASE WHEN losses < {LOSSES_TO_RUN_ALONE} THEN losses + 1 ELSE losses END
    FROM runs WHERE chunks.id = :chunk AND epoch = :epoch AND chunks.state = 'queued'
        AND runs.id = run_id AND model = :model AND {RUN_STATE} = 'active' AND {MAY_TAKE_RUN}
    RETURNING attempt, run_id, name, timeout_s, crashes, recovered, chunks.round, chunks.created_at,
        extract(epoch FROM now() - chunks.created_at)::float AS waited_s, numbers, cancelled,
        (SELECT losses FROM chunks AS before WHERE before.id = :chunk) AS losses
""")

# A promoted replica may lack the last commits, and then issues some ids and epochs a second time. So a lease is also
# known by its worker, and by when its chunk was created.
_CHUNKS_STILL_HELD = """
    chunks JOIN unnest(CAST({ids} AS bigint[]), CAST({epochs} AS int[]), CAST({created} AS timestamptz[]))
        AS held (id, epoch, created_at)
    ON (chunks.id, chunks.epoch, chunks.created_at) = (held.id, held.epoch, held.created_at)
        AND chunks.state = 'leased' AND chunks.worker = {worker}
"""

# This is the fence for all the statements below, which are run only for the chunks that it returns and locks.
# Locks are taken in the order of the ids, and `tickets.py` skips locked rows, so nothing deadlocks.
_FENCE = f"""
    SELECT chunks.id, chunks.epoch, {RUN_STATE}, cancelled, numbers
    FROM {_CHUNKS_STILL_HELD.format(ids=":ids", epochs=":epochs", created=":created", worker=":worker")}
    JOIN runs ON runs.id = run_id WHERE runs.state <> 'deleted' ORDER BY chunks.id
"""
# This lock keeps others from taking the chunks away while the results are inserted, but lets a renewal through.
_RESERVE_CHUNKS = text(f"{_FENCE} FOR KEY SHARE OF chunks")
_LOCK_CHUNKS = text(f"{_FENCE} FOR UPDATE OF chunks")

# leased -> leased. This waits for no lock. Nobody takes back a chunk that is locked.
_RENEW_LEASES = f"""
    UPDATE chunks SET expires_at = {LEASE_EXPIRY} WHERE id IN (
        SELECT chunks.id
        FROM {_CHUNKS_STILL_HELD.format(ids="%(ids)s", epochs="%(epochs)s", created="%(created)s", worker="%(worker)s")}
        FOR NO KEY UPDATE OF chunks SKIP LOCKED)
"""

# leased -> leased. The chunk keeps only the jobs that the worker goes on with.
_KEEP_JOBS = text(f"""
    UPDATE chunks SET numbers = :numbers, open_tokens = :open_tokens, losses = coalesce(:losses, losses),
                      recovered = false, expires_at = {LEASE_EXPIRY}
    WHERE id = :chunk
""")

# leased -> pending. The chunk waits for a new ticket, with the jobs that the worker gives up.
_HAND_BACK_CHUNK = text("""
    UPDATE chunks SET numbers = :numbers, crashes = :crashes, losses = :losses, open_tokens = 0, state = 'pending',
                      worker = NULL, recovered = false
    WHERE id = :chunk
""")

# Some of a chunk's jobs become a new, pending chunk.
_SPLIT_OFF_CHUNK = text("""
    INSERT INTO chunks (run_id, numbers, attempt, crashes, losses, cancelled, round)
    SELECT run_id, :numbers, attempt, :crashes, :losses, cancelled, round FROM chunks WHERE id = :chunk
""")

# leased -> deleted. Every job of these chunks has its result.
_DELETE_FINISHED_CHUNKS = text("DELETE FROM chunks WHERE id = ANY(:chunks)")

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
    losses: int = 0
    """How many earlier leases of these jobs ended without a word from their worker."""
    created_at: datetime | None = None
    """When the chunk was created."""

    def __hash__(self) -> int:
        """A lease is looked up for each result, and hashing all its fields would be slow."""
        return self.chunk


@dataclass(frozen=True, slots=True)
class ControlMessage:
    """What the user wants of a lease holder: the state of the run, and the numbers of the jobs to cancel."""

    run_state: RunState
    cancelled: tuple[int, ...]


class Grant(NamedTuple):
    """What a worker gets for a valid ticket."""

    lease: Lease
    numbers: list[int]
    control: ControlMessage


class Claim(NamedTuple):
    """A grant whose jobs have been read."""

    lease: Lease
    jobs: list[Job | UnrunnableJob]
    control: ControlMessage


@dataclass(frozen=True, slots=True)
class LeaseUpdate:
    """A worker's report on one chunk.

    A job of the chunk that is in none of `results`, `kept` and `returned` goes back to the queue. The worker may not
    have read it, or a failover may have undone the write that stored its result.
    """

    lease: Lease
    results: dict[int, Result]
    """The new results, by job number."""
    kept: list[int]
    """The jobs that the worker goes on with."""
    returned: list[list[int]] = field(default_factory=list)
    """The jobs that it hands back for another worker. Each list becomes a chunk."""
    snapshots: dict[int, tuple[Snapshot, Result]] = field(default_factory=dict)
    """For unfinished jobs: the snapshot to go on from, and the result to use if they never go on."""
    crashes: int = 0
    """The count of crashes for the chunks that are handed back."""
    open_tokens: int = 0
    """The tokens that the kept jobs have generated so far."""
    seconds: float = 0.0
    """The chunk's share of the worker's time since its last update."""
    setup: str = "{}"
    """What the worker generates with, as JSON: the revision, the dtype, the chat template and the model's defaults."""
    losses: int | None = None
    """The chunk's new count of lost leases, if the worker changes it."""

    def job_results(self) -> list[JobResult]:
        lease = self.lease
        return [JobResult(lease.run_id, number, lease.round, result) for number, result in self.results.items()]

    def postponing(self, numbers: set[int]) -> "LeaseUpdate":
        """This update without the results and the snapshots of some jobs. The worker keeps those for a later one."""
        if not numbers:
            return self
        returned = [[number for number in part if number not in numbers] for part in self.returned]
        return replace(
            self,
            results={number: result for number, result in self.results.items() if number not in numbers},
            snapshots={number: saved for number, saved in self.snapshots.items() if number not in numbers},
            returned=[part for part in returned if part],
            kept=self.kept + sorted(numbers.difference(self.kept)),
        )


class _StoredChunk(NamedTuple):
    control: ControlMessage
    numbers: list[int]


@dataclass(slots=True)
class _WorkerTime:
    seconds: float = 0.0
    has_results: bool = False


def take_lease(
    db: Database, worker: str, model: str, chunk: int, epoch: int, weights: str | None = None
) -> Grant | None:
    """Lease a ticket's chunk. Return None if the ticket is outdated or repeated, or its run has stopped.

    With `weights`, which are those that the worker has loaded, it also returns None for a run of any others.
    """
    with db.transaction(stall_s=STALL_S) as connection:
        ticket = {"worker": worker, "model": model, "chunk": chunk, "epoch": epoch, "weights": weights}
        claimed = connection.execute(_CLAIM_CHUNK, ticket).first()
    if claimed is None:
        return None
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
        losses=claimed.losses,
        created_at=claimed.created_at,
    )
    return Grant(lease, claimed.numbers, ControlMessage("active", tuple(claimed.cancelled)))


def claim(db: Database, worker: str, model: str, chunk: int, epoch: int, weights: str | None = None) -> Claim | None:
    """`take_lease` and `read_jobs` in one, for a caller that has nothing to do between them."""
    grant = take_lease(db, worker, model, chunk, epoch, weights)
    if grant is None:
        return None
    return Claim(grant.lease, read_jobs(db, grant.lease.run_id, grant.numbers), grant.control)


def renew_leases(db: Database, worker: str, leases: list[Lease]) -> None:
    """Extend those of the leases that the worker still holds, in one statement that waits for no other."""
    if leases:
        db.rows(_RENEW_LEASES, **_fence_parameters(worker, leases))


def write_updates(
    db: Database, worker: str, updates: list[LeaseUpdate], payload: Payload | None = None, rehearsal: bool = False
) -> dict[Lease, ControlMessage]:
    """Store results, renew leases and hand jobs back, in one transaction that is safe to repeat.

    It returns a control message for each lease that the worker still held. Updates for other leases are dropped.
    `payload` has the updates' results and snapshots, if the caller has encoded them. A rehearsal is rolled back.
    """
    if payload is None:
        payload = _encode(db, updates)
    stall_s = STALL_S + payload.size // _SLOWEST_BYTES_PER_S
    while True:
        with db.transaction(stall_s=stall_s) as connection:
            reserved = _fence(connection, _RESERVE_CHUNKS, worker, updates)
            updates = [update for update in updates if update.lease in reserved]
            payload.insert(connection, worker, [update.lease for update in updates])
            _add_worker_time(connection, worker, updates)
            locked = _fence(connection, _LOCK_CHUNKS, worker, updates)
            if len(locked) < len(reserved):  # A run has been deleted meanwhile.
                connection.rollback()
                continue
            _update_chunks(connection, [_reconciled(update, locked[update.lease].numbers) for update in updates])
            if rehearsal:
                connection.rollback()
        return {lease: chunk.control for lease, chunk in locked.items()}


def _encode(db: Database, updates: list[LeaseUpdate]) -> Payload:
    payload = Payload(db, [job for update in updates for job in update.job_results()])
    for update in updates:
        lease = update.lease
        for job in update.job_results():
            payload.add_result(lease, job)
        for number, (snapshot, partial) in update.snapshots.items():
            payload.add_snapshot(lease, JobResult(lease.run_id, number, lease.round, partial), snapshot)
    return payload


def _fence_parameters(worker: str, leases: list[Lease]) -> dict[str, object]:
    return {
        "worker": worker,
        "ids": [lease.chunk for lease in leases],
        "epochs": [lease.epoch for lease in leases],
        "created": [lease.created_at for lease in leases],
    }


def _fence(
    connection: Connection, statement: TextClause, worker: str, updates: list[LeaseUpdate]
) -> dict[Lease, _StoredChunk]:
    leases = [update.lease for update in updates]
    by_chunk_and_epoch = {(lease.chunk, lease.epoch): lease for lease in leases}
    held = {}
    for chunk, epoch, run_state, cancelled, numbers in connection.execute(statement, _fence_parameters(worker, leases)):
        held[by_chunk_and_epoch[chunk, epoch]] = _StoredChunk(ControlMessage(run_state, tuple(cancelled)), numbers)
    return held


def _reconciled(update: LeaseUpdate, stored_numbers: list[int]) -> LeaseUpdate:
    """The update for the jobs that the chunk really has, so that no job is dropped, and none is queued twice.

    The chunk has fewer jobs than the worker knows if the reply to an earlier write was lost.
    """
    unfinished = set(stored_numbers).difference(update.results)
    if not update.returned and unfinished == set(update.kept):
        return update
    unmentioned = unfinished.difference(update.kept, *update.returned)
    parts = [[number for number in part if number in unfinished] for part in update.returned]
    parts.append([number for number in stored_numbers if number in unmentioned])
    kept = [number for number in update.kept if number in unfinished]
    return replace(update, kept=kept, returned=[part for part in parts if part])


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
        if spent.seconds or spent.has_results
    ]
    if rows:
        connection.execute(_ADD_WORKER_TIME, rows)


def _update_chunks(connection: Connection, updates: list[LeaseUpdate]) -> None:
    for update in updates:
        if update.returned:
            _hand_back_jobs(connection, update)
    _keep_jobs(connection, updates)
    _delete_finished_chunks(connection, updates)


def _changed_losses(update: LeaseUpdate) -> int | None:
    """Saved tokens show that the jobs get on, so they undo the losses that a chunk had while it ran alone."""
    if update.snapshots and update.lease.losses >= LOSSES_TO_RUN_ALONE:
        return LOSSES_TO_RUN_ALONE
    return update.losses


def _hand_back_jobs(connection: Connection, update: LeaseUpdate) -> None:
    """Make a pending chunk of each list of returned jobs. If no job is kept, the old chunk serves for the first."""
    losses = _changed_losses(update)
    if losses is None:
        losses = update.lease.losses
    common = {"chunk": update.lease.chunk, "crashes": update.crashes, "losses": losses}
    parts = [{**common, "numbers": numbers} for numbers in update.returned]
    if update.kept:
        connection.execute(_SPLIT_OFF_CHUNK, parts)
        return
    first, *others = parts
    if others:
        connection.execute(_SPLIT_OFF_CHUNK, others)
    connection.execute(_HAND_BACK_CHUNK, first)


def _keep_jobs(connection: Connection, updates: list[LeaseUpdate]) -> None:
    rows = [
        {
            "chunk": update.lease.chunk,
            "numbers": update.kept,
            "open_tokens": update.open_tokens,
            "losses": _changed_losses(update),
        }
        for update in updates
        if update.kept
    ]
    if rows:
        connection.execute(_KEEP_JOBS, rows)


def _delete_finished_chunks(connection: Connection, updates: list[LeaseUpdate]) -> None:
    finished = [update.lease.chunk for update in updates if not update.kept and not update.returned]
    if finished:
        connection.execute(_DELETE_FINISHED_CHUNKS, {"chunks": finished})
