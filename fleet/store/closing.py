"""Ending runs: those that are complete, those that were stopped, and those that only fail."""

from sqlalchemy import text

from fleet.protocol.results import load_result, stopped_result
from fleet.store.database import Database
from fleet.store.results import JobResult, insert_results
from fleet.store.runs import LIVE_LEASE, RUN_COLUMNS, RUN_STATE, StoredRun
from fleet.store.workers import STALL_S

WATCHED_JOBS, TOO_MANY_FAILURES = 200, 190

# If a retry or a session's step commits meanwhile, Postgres reads the run again, but not its chunks.
# The last condition notices that.
_MARK_FINISHED = text(f"""
    UPDATE runs SET finished_at = now() WHERE id IN (
        SELECT id FROM runs WHERE model = :model AND finished_at IS NULL AND state <> 'deleted' AND CASE
            WHEN {RUN_STATE} IN ('cancelled', 'expired')
            THEN NOT EXISTS (SELECT FROM chunks WHERE run_id = runs.id AND {LIVE_LEASE})
            ELSE NOT EXISTS (SELECT FROM chunks WHERE run_id = runs.id) END
            AND (round, total) = (SELECT round, total FROM runs AS seen WHERE seen.id = runs.id)
        ORDER BY id FOR NO KEY UPDATE)
    RETURNING {RUN_COLUMNS}, {RUN_STATE}
""")

_PARTIALS = text("SELECT number, round, partial FROM snapshots JOIN jobs USING (run_id, number) WHERE run_id = :run")

# By number and not by time, since a job fails far sooner than it succeeds. Skipped rows do not count.
_HALT = f"""
    UPDATE runs SET state = 'halted'
    WHERE id = ANY(%(runs)s) AND state = 'active' AND watch_failures AND total > {WATCHED_JOBS} AND (
        SELECT count(*) FROM results JOIN jobs USING (run_id, number, round)
        WHERE run_id = runs.id AND number <= {WATCHED_JOBS} AND status = 'failed' AND worker <> ''
    ) >= {TOO_MANY_FAILURES}
"""


def close_runs(db: Database, model: str) -> list[StoredRun]:
    """The runs that have just ended. Call it after a commit, so that the last of two workers sees both.

    Jobs of a stopped run that had been handed back get their saved text as their result.
    """
    with db.transaction(stall_s=STALL_S) as connection:
        rows = connection.execute(_MARK_FINISHED, {"model": model}).all()
        for run_id, *_, state in rows:
            partials = connection.execute(_PARTIALS, {"run": run_id})
            endings = [JobResult(run_id, n, r, stopped_result(load_result(saved), state)) for n, r, saved in partials]
            insert_results(connection, "", endings)
    return [StoredRun(*row[:-1]) for row in rows]


def halt_failing(db: Database, run_ids: list[int]) -> None:
    db.rows(_HALT, runs=run_ids)
