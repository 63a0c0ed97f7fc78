"""Ending runs: those that are complete, those that were stopped, and those that only fail."""

from sqlalchemy import text

from fleet.outcomes import Outcome
from fleet.store.database import Database
from fleet.store.results import insert_results
from fleet.store.runs import LIVE_LEASE, RUN_COLUMNS, RUN_STATE, Run

WATCHED_JOBS, TOO_MANY_FAILURES = 200, 190

_MARK_FINISHED = text(f"""
    UPDATE runs SET finished_at = now() WHERE id IN (
        SELECT id FROM runs WHERE model = :model AND finished_at IS NULL AND state <> 'deleted' AND CASE
            WHEN {RUN_STATE} IN ('cancelled', 'expired')
            THEN NOT EXISTS (SELECT FROM chunks WHERE run_id = runs.id AND {LIVE_LEASE})
            ELSE NOT EXISTS (SELECT FROM chunks WHERE run_id = runs.id) END
        ORDER BY id FOR NO KEY UPDATE)
    RETURNING {RUN_COLUMNS}, {RUN_STATE}
""")

_PARTIALS = text("SELECT number, partial FROM snapshots WHERE run_id = :run")

# By number and not by time, since a job fails far sooner than it succeeds. Skipped rows do not count.
_HALT = f"""
    UPDATE runs SET state = 'halted'
    WHERE id = ANY(%(runs)s) AND state = 'active' AND watch_failures AND total > {WATCHED_JOBS} AND (
        SELECT count(*) FROM results
        WHERE run_id = runs.id AND number <= {WATCHED_JOBS} AND status = 'failed' AND worker <> ''
    ) >= {TOO_MANY_FAILURES}
"""


def close_runs(db: Database, model: str) -> list[Run]:
    """The runs that have just ended. Call it after a commit, so that the last of two workers sees both.

    Jobs of a stopped run that had been handed back get their saved text as their result.
    """
    with db.transaction(stall_s=5) as connection:
        rows = connection.execute(_MARK_FINISHED, {"model": model}).all()
        for run_id, *_, state in rows:
            partials = connection.execute(_PARTIALS, {"run": run_id})
            insert_results(connection, "", [(run_id, n, Outcome.loads(saved).stopped(state)) for n, saved in partials])
    return [Run(*row[:-1]) for row in rows]


def halt_failing(db: Database, run_ids: list[int]) -> None:
    db.rows(_HALT, runs=run_ids)
