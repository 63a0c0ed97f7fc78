"""Which chunks get a ticket next, and taking back those whose ticket or lease has lapsed."""

from collections import Counter
from dataclasses import dataclass

from sqlalchemy import text

from fleet.store.database import Database
from fleet.store.runs import PRIORITIES, RUN_STATE
from fleet.store.workers import EXPIRY, LEASE_S, LIVE_WORKER, STALL_S

LANES = 1 + 2 * len(PRIORITIES)
"""Workers empty the lowest lane first. Lane 0 has a dead worker's chunks and sessions' steps. Each priority has
two more: one for the first tickets of a run that has nothing under way, and one for the rest."""

_TICKETS_A_WORKER = 16
_RUNS_AT_ONCE = 64
_OPEN = f"model = :model AND finished_at IS NULL AND {RUN_STATE} = 'active'"

_TRY_LOCK = text("SELECT pg_try_advisory_xact_lock(hashtext('tokenmill:feed:' || :model))")

_KEEP_TICKETS = text(f"""
    UPDATE chunks SET expires_at = {EXPIRY} WHERE id IN (
        SELECT id FROM chunks JOIN unnest(CAST(:ids AS bigint[]), CAST(:epochs AS int[])) AS seen (id, epoch)
            USING (id, epoch)
        WHERE state = 'queued' AND expires_at < now() + interval '{LEASE_S / 2}s' FOR UPDATE SKIP LOCKED)
""")

# An outage of Postgres lapses every lease, so their owners get the time of one lease to renew them.
_RECLAIM = text(f"""
    UPDATE chunks SET state = 'pending', recovered = recovered OR state = 'leased', worker = NULL, open_tokens = 0
    WHERE id IN (
        SELECT id FROM chunks
        WHERE run_id IN (SELECT id FROM runs WHERE {_OPEN}) AND state IN ('queued', 'leased') AND expires_at < now()
            AND (state = 'queued' OR pg_postmaster_start_time() < now() - interval '{LEASE_S}s')
        FOR UPDATE SKIP LOCKED)
""")

_WAITING_RUNS = text(f"""
    SELECT id, name, priority, busy.queued, busy.queued + busy.leased AS under_way,
           (SELECT count(*) FROM workers WHERE model = :model AND {LIVE_WORKER}) AS workers
    FROM runs, LATERAL (
        SELECT count(*) FILTER (WHERE state = 'queued') AS queued, count(*) FILTER (WHERE state = 'leased') AS leased
        FROM chunks WHERE run_id = runs.id AND state IN ('queued', 'leased')) AS busy
    WHERE {_OPEN} AND EXISTS (SELECT FROM chunks WHERE run_id = runs.id AND state = 'pending')
    ORDER BY priority, id LIMIT {_RUNS_AT_ONCE}
""")

_ISSUE = text(f"""
    UPDATE chunks SET state = 'queued', epoch = epoch + 1, expires_at = {EXPIRY}
    WHERE state = 'pending' AND id = ANY(ARRAY(
        (SELECT id FROM chunks WHERE run_id = :run AND state = 'pending' ORDER BY id LIMIT :room)
        UNION SELECT id FROM chunks WHERE run_id = :run AND recovered))
    RETURNING id, epoch, numbers, recovered,
              (SELECT name FROM workers WHERE name = prefers AND model = :model AND ready AND {LIVE_WORKER})
""")


@dataclass(frozen=True, slots=True)
class Ticket:
    chunk: int
    epoch: int
    run: str
    numbers: tuple[int, ...]
    lane: int
    worker: str | None
    """Whose own queue it is for, if anyone's."""


def issue_tickets(db: Database, model: str, waiting: list[tuple[int, int]] | None = None) -> list[Ticket]:
    """Fill the model's window of tickets, unless another process is at it. The caller publishes them.

    Runs of one priority get equal parts of the window, and so of the fleet. With `waiting`,
    the (chunk, epoch) of each ticket now in Redis, lapsed chunks are taken back first.
    """
    turns: list[tuple[int, Ticket]] = []
    with db.transaction(stall_s=STALL_S) as connection:
        if not connection.scalar(_TRY_LOCK, {"model": model}):
            return []
        if waiting is not None:
            seen = {"ids": [chunk for chunk, _ in waiting], "epochs": [epoch for _, epoch in waiting]}
            connection.execute(_KEEP_TICKETS, seen)
            connection.execute(_RECLAIM, {"model": model})
        runs = connection.execute(_WAITING_RUNS, {"model": model}).all()
        peers = Counter(run.priority for run in runs)
        for run in runs:
            share = max(2, _TICKETS_A_WORKER * max(1, run.workers) // peers[run.priority])
            if run.queued >= share and waiting is None:
                continue
            room = max(0, share - run.queued)
            issued = connection.execute(_ISSUE, {"run": run.id, "model": model, "room": room}).all()
            ahead = 0 if run.under_way else max(1, run.workers)  # A small run has a chunk for each worker.
            for turn, (chunk, epoch, numbers, recovered, worker) in enumerate(sorted(map(tuple, issued))):
                lane = 0 if recovered else 1 + 2 * run.priority + (turn >= ahead)
                turns.append((turn, Ticket(chunk, epoch, run.name, tuple(numbers), lane, worker)))
    return [ticket for _, ticket in sorted(turns, key=lambda item: (item[1].lane, item[0]))]
