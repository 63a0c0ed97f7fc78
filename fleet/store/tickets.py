"""Choosing the chunks that go into the queue next, and taking back those whose ticket or lease has lapsed.

A ticket is the Celery task that offers one chunk to the workers. Only a small window of tickets is in Redis at a time.
The other chunks wait in Postgres, so a new run need not wait behind all the jobs of a large one.
"""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import Connection, text

from fleet.store.database import Database
from fleet.store.run_weights import WORTH_A_TICKET
from fleet.store.runs import PRIORITIES, RUN_STATE
from fleet.store.sessions import PREFERRED_WORKER
from fleet.store.workers import LEASE_EXPIRY, LEASE_S, LIVE_WORKER, STALL_S

URGENT_LANE = 0
_LANES_PER_PRIORITY = 2

LANES = 1 + _LANES_PER_PRIORITY * len(PRIORITIES)
"""The number of Celery priorities, which are called lanes here to tell them from the priorities of runs.

Workers empty the lowest lane first. Lane 0 is for urgent chunks, such as a dead worker's. Each priority of a run has
two more lanes: one for the first tickets of a run that has nothing under way, and one for the rest.
"""

_TICKETS_PER_WORKER = 16
_MIN_TICKETS_PER_RUN = 2
_MAX_RUNS_AT_ONCE = 64

_ACTIVE_RUN_OF_MODEL = f"model = :model AND finished_at IS NULL AND {RUN_STATE} = 'active'"

# One process at a time issues a model's tickets. The others do not wait, since it does their work too.
_TRY_LOCK_MODEL = text("SELECT pg_try_advisory_xact_lock(hashtext('tokenmill:feed:' || :model))")

# queued -> queued. A ticket that is still in Redis must not lapse. It is renewed once half of its time has passed.
_RENEW_WAITING_TICKETS = text(f"""
    UPDATE chunks SET expires_at = {LEASE_EXPIRY} WHERE id IN (
        SELECT id FROM chunks JOIN unnest(CAST(:ids AS bigint[]), CAST(:epochs AS int[])) AS seen (id, epoch)
            USING (id, epoch)
        WHERE state = 'queued' AND expires_at < now() + interval '{LEASE_S / 2}s' FOR UPDATE SKIP LOCKED)
""")

# queued or leased -> pending. The ticket was lost, or the worker has died, which makes the chunk urgent.
# An outage of Postgres lets every lease lapse, so after a restart the workers get the time of one lease to renew.
_RECLAIM_LAPSED_CHUNKS = text(f"""
    UPDATE chunks SET state = 'pending', recovered = recovered OR state = 'leased', worker = NULL, open_tokens = 0
    WHERE id IN (
        SELECT id FROM chunks
        WHERE run_id IN (SELECT id FROM runs WHERE {_ACTIVE_RUN_OF_MODEL})
            AND state IN ('queued', 'leased') AND expires_at < now()
            AND (state = 'queued' OR pg_postmaster_start_time() < now() - interval '{LEASE_S}s')
        FOR UPDATE SKIP LOCKED)
""")

_RUNS_WITH_PENDING_CHUNKS = text(f"""
    SELECT id, name, priority, busy.queued, busy.queued + busy.leased AS under_way,
           (SELECT count(*) FROM workers WHERE model = :model AND {LIVE_WORKER}) AS workers
    FROM runs, LATERAL (
        SELECT count(*) FILTER (WHERE state = 'queued') AS queued, count(*) FILTER (WHERE state = 'leased') AS leased
        FROM chunks WHERE run_id = runs.id AND state IN ('queued', 'leased')) AS busy
    WHERE {_ACTIVE_RUN_OF_MODEL} AND EXISTS (SELECT FROM chunks WHERE run_id = runs.id AND state = 'pending')
        AND {WORTH_A_TICKET}
    ORDER BY priority, id LIMIT {_MAX_RUNS_AT_ONCE}
""")

# pending -> queued, for the run's oldest chunks that fit into the window, and for all its urgent ones.
# The new epoch makes every earlier ticket and lease of the chunk worthless.
_ISSUE_TICKETS = text(f"""
    UPDATE chunks SET state = 'queued', epoch = epoch + 1, expires_at = {LEASE_EXPIRY}
    WHERE state = 'pending' AND id = ANY(ARRAY(
        (SELECT id FROM chunks WHERE run_id = :run AND state = 'pending' ORDER BY id LIMIT :room)
        UNION SELECT id FROM chunks WHERE run_id = :run AND recovered))
    RETURNING id, epoch, numbers, recovered, {PREFERRED_WORKER} AS preferred_worker
""")


@dataclass(frozen=True, slots=True)
class Ticket:
    """The offer of one chunk to the workers. It is good for one claim."""

    chunk: int
    epoch: int
    run: str
    numbers: tuple[int, ...]
    """The numbers of the chunk's jobs."""
    lane: int
    worker: str | None
    """The worker into whose own queue the ticket goes, or None for the model's queue."""


class _RunWithPendingChunks(NamedTuple):
    """A run that has pending chunks."""

    id: int
    name: str
    priority: int
    queued: int
    """The number of its chunks that have a ticket."""
    under_way: int
    """The number of its chunks that have a ticket or a lease."""
    workers: int
    """The number of live workers for its model."""


class _IssuedTicket(NamedTuple):
    ticket: Ticket
    turn: int
    """Its position among the new tickets of its run."""


def issue_tickets(db: Database, model: str, tickets_in_redis: list[tuple[int, int]] | None = None) -> list[Ticket]:
    """Fill the model's window of tickets, unless another process is doing so. The caller publishes them, in this order.

    Runs of one priority get equal shares of the window, and so of the fleet. `tickets_in_redis` has the chunk and
    the epoch of each ticket that is there. If it is given, chunks whose ticket or lease has lapsed are taken back.
    """
    issued: list[_IssuedTicket] = []
    with db.transaction(stall_s=STALL_S) as connection:
        if not connection.scalar(_TRY_LOCK_MODEL, {"model": model}):
            return []
        if tickets_in_redis is not None:
            _reclaim_lapsed_chunks(connection, model, tickets_in_redis)
        runs = [
            _RunWithPendingChunks._make(row) for row in connection.execute(_RUNS_WITH_PENDING_CHUNKS, {"model": model})
        ]
        runs_by_priority = Counter(run.priority for run in runs)
        for run in runs:
            window = _TICKETS_PER_WORKER * max(1, run.workers)
            share = max(_MIN_TICKETS_PER_RUN, window // runs_by_priority[run.priority])
            room = max(0, share - run.queued)
            # Chunks that were just taken back may be urgent, and those get a ticket even if there is no room.
            if room or tickets_in_redis is not None:
                issued += _issue_for_run(connection, model, run, room)
    # Within a lane, the runs take turns.
    issued.sort(key=lambda each: (each.ticket.lane, each.turn))
    return [each.ticket for each in issued]


def _reclaim_lapsed_chunks(connection: Connection, model: str, tickets_in_redis: list[tuple[int, int]]) -> None:
    chunk_ids = [chunk for chunk, _ in tickets_in_redis]
    epochs = [epoch for _, epoch in tickets_in_redis]
    connection.execute(_RENEW_WAITING_TICKETS, {"ids": chunk_ids, "epochs": epochs})
    connection.execute(_RECLAIM_LAPSED_CHUNKS, {"model": model})


def _issue_for_run(connection: Connection, model: str, run: _RunWithPendingChunks, room: int) -> list[_IssuedTicket]:
    chunks = connection.execute(_ISSUE_TICKETS, {"run": run.id, "model": model, "room": room}).all()
    issued = []
    for turn, chunk in enumerate(sorted(chunks, key=lambda chunk: chunk.id)):
        lane = URGENT_LANE if chunk.recovered else _lane(run, turn)
        ticket = Ticket(chunk.id, chunk.epoch, run.name, tuple(chunk.numbers), lane, chunk.preferred_worker)
        issued.append(_IssuedTicket(ticket, turn))
    return issued


def _lane(run: _RunWithPendingChunks, turn: int) -> int:
    front_lane = URGENT_LANE + 1 + _LANES_PER_PRIORITY * run.priority
    # A small run is cut into one chunk for each worker, so this lets all of it go ahead of a large one.
    if not run.under_way and turn < max(1, run.workers):
        return front_lane
    return front_lane + 1
