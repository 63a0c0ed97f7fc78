"""Marking runs as finished, and pausing a run whose first jobs nearly all fail."""

from sqlalchemy import Connection, text

from fleet.protocol.results import load_result, stopped_result
from fleet.store.database import Database
from fleet.store.results import NO_WORKER, JobResult, insert_results
from fleet.store.runs import LIVE_LEASE, RUN_COLUMNS, RUN_STATE, StoredRun
from fleet.store.workers import STALL_S

WATCHED_JOBS = 200
TOO_MANY_FAILURES = 190
"""A run pauses itself once this many of its first `WATCHED_JOBS` jobs have failed."""

# A run is finished when it has no chunk left or, if it was cancelled or has expired, when no worker holds one.
# If another transaction gives the run more jobs meanwhile, Postgres reads the run's row again, but not its chunks.
# The condition on `round` and `total` notices that, and leaves the run open.
_MARK_FINISHED = text(f"""
    UPDATE runs SET finished_at = now() WHERE id IN (
        SELECT id FROM runs WHERE model = :model AND finished_at IS NULL AND state <> 'deleted' AND CASE
            WHEN {RUN_STATE} IN ('cancelled', 'expired')
            THEN NOT EXISTS (SELECT FROM chunks WHERE run_id = runs.id AND {LIVE_LEASE})
            ELSE NOT EXISTS (SELECT FROM chunks WHERE run_id = runs.id) END
            AND (round, total) = (SELECT round, total FROM runs AS seen WHERE seen.id = runs.id)
        ORDER BY id FOR NO KEY UPDATE)
    RETURNING {RUN_COLUMNS}, {RUN_STATE} AS run_state
""")

_PARTIAL_RESULTS = text("""
    SELECT number, round, partial FROM snapshots JOIN jobs USING (run_id, number) WHERE run_id = :run
""")

# The first jobs are chosen by number, not by when they ended, because a job fails far sooner than it succeeds.
# Rows that were skipped as invalid have no worker, and do not count.
_HALT_IF_FAILING = f"""
    UPDATE runs SET state = 'halted'
    WHERE id = ANY(%(runs)s) AND state = 'active' AND watch_failures AND total > {WATCHED_JOBS} AND (
        SELECT count(*) FROM results JOIN jobs USING (run_id, number, round)
        WHERE run_id = runs.id AND number <= {WATCHED_JOBS} AND status = 'failed' AND worker <> ''
    ) >= {TOO_MANY_FAILURES}
"""


def close_runs(db: Database, model: str) -> list[StoredRun]:
    """Mark the model's runs that have just ended as finished, and return them.

    Call it after the results are committed. Then, if two workers store a run's last results at once, the later of
    them sees both.
    """
    with db.transaction(stall_s=STALL_S) as connection:
        finished = connection.execute(_MARK_FINISHED, {"model": model}).all()
        for row in finished:
            _store_partial_results(connection, row.id, row.run_state)
    return [StoredRun.from_row(row) for row in finished]


def halt_failing(db: Database, run_ids: list[int]) -> None:
    """Pause those of these runs whose first jobs have nearly all failed."""
    db.rows(_HALT_IF_FAILING, runs=run_ids)


def _store_partial_results(connection: Connection, run_id: int, run_state: str) -> None:
    """In a run that was cancelled or has expired, a job that was handed back gets its saved text as its result."""
    results = []
    for number, round_number, partial in connection.execute(_PARTIAL_RESULTS, {"run": run_id}):
        result = stopped_result(load_result(partial), run_state)
        results.append(JobResult(run_id, number, round_number, result))
    insert_results(connection, NO_WORKER, results)
