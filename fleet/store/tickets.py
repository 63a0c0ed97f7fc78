"""Which chunks get a ticket next, and taking back those whose ticket or lease has lapsed."""

from dataclasses import dataclass

from sqlalchemy import text

from fleet.store.database import Database

LEASE_S = 8
"""How long a lease, a ticket or a worker's heartbeat counts without being renewed."""
_TICKETS_A_WORKER = 16

_TRY_LOCK = text("""
    SELECT pg_try_advisory_xact_lock(hashtext('tokenmill:feed:' || :model)),
           set_config('idle_in_transaction_session_timeout', '5s', true)
""")

_OPEN_RUNS = "SELECT id FROM runs WHERE model = :model AND finished_at IS NULL"

_KEEP_TICKETS = text(f"""
    UPDATE chunks SET expires_at = now() + interval '{LEASE_S}s' WHERE id IN (
        SELECT id FROM chunks JOIN unnest(CAST(:ids AS bigint[]), CAST(:epochs AS int[])) AS seen (id, epoch)
            USING (id, epoch)
        WHERE state = 'queued' AND expires_at < now() + interval '{LEASE_S / 2}s' FOR UPDATE SKIP LOCKED)
""")

_RECLAIM = text(f"""
    UPDATE chunks SET state = 'pending', worker = NULL, expires_at = NULL, open_tokens = 0 WHERE id IN (
        SELECT id FROM chunks
        WHERE run_id IN ({_OPEN_RUNS}) AND state IN ('queued', 'leased') AND expires_at < now()
        FOR UPDATE SKIP LOCKED)
""")

_ROOM = text(f"""
    SELECT {_TICKETS_A_WORKER} * greatest(1, (
               SELECT count(*) FROM workers WHERE model = :model AND seen_at > now() - interval '{LEASE_S}s'))
           - (SELECT count(*) FROM chunks WHERE run_id IN ({_OPEN_RUNS}) AND state = 'queued')
""")

# The run with the fewest chunks under way goes first, so that runs share the fleet.
_ISSUE = text(f"""
    WITH chosen AS (
        SELECT next.id, busy.chunks + row_number() OVER (PARTITION BY run.id ORDER BY next.id) AS turn
        FROM ({_OPEN_RUNS}) AS run,
        LATERAL (SELECT count(*) AS chunks FROM chunks
                 WHERE run_id = run.id AND state IN ('queued', 'leased')) AS busy,
        LATERAL (SELECT id FROM chunks WHERE run_id = run.id AND state = 'pending'
                 ORDER BY id LIMIT :room) AS next
        ORDER BY turn, next.id LIMIT :room
    ), issued AS (
        UPDATE chunks SET state = 'queued', epoch = epoch + 1, expires_at = now() + interval '{LEASE_S}s'
        FROM chosen WHERE chunks.id = chosen.id AND state = 'pending'
        RETURNING chunks.id, epoch, run_id, cardinality(numbers) AS jobs, turn
    )
    SELECT issued.id, epoch, runs.name, jobs FROM issued JOIN runs ON runs.id = run_id ORDER BY turn, issued.id
""")


@dataclass(frozen=True, slots=True)
class Ticket:
    chunk: int
    epoch: int
    run: str
    jobs: int


def issue_tickets(db: Database, model: str, waiting: list[tuple[int, int]] | None = None) -> list[Ticket]:
    """Fill the model's window of tickets, unless another process is at it. The caller publishes them.

    With `waiting`, the (chunk, epoch) of each ticket now in Redis, lapsed chunks are taken back first.
    """
    with db.transaction() as connection:
        if not connection.scalar(_TRY_LOCK, {"model": model}):
            return []
        if waiting is not None:
            seen = {"ids": [chunk for chunk, _ in waiting], "epochs": [epoch for _, epoch in waiting]}
            connection.execute(_KEEP_TICKETS, seen)
            connection.execute(_RECLAIM, {"model": model})
        room = connection.execute(_ROOM, {"model": model}).scalar_one()
        if room <= 0:
            return []
        return [Ticket(*row) for row in connection.execute(_ISSUE, {"model": model, "room": room})]
