"""Marking runs as finished, and pausing a run whose first jobs nearly all fail."""

from collections.abc import Collection

from sqlalchemy import text

from fleet.store.database import Database
from fleet.store.partial_results import store_partial_results
from fleet.store.run_lock import lock_run
from fleet.store.runs import IS_CURRENT_RESULT, LIVE_LEASE, RUN_COLUMNS, RUN_STATE, STOPPED_STATES, StoredRun
from fleet.store.workers import STALL_S

WATCHED_JOBS = 200
TOO_MANY_FAILURES = 190
"""A run pauses itself once this many of its first `WATCHED_JOBS` jobs have failed."""

_RUNS_PER_SWEEP = 256
_STALL_WITH_PARTIAL_RESULTS_S = 120  # To read and write a very large partial result takes longer than `STALL_S`.

# Whoever stores a run's last result closes the run. A sweep is for the runs that were cancelled or have expired, and
# for the rare one that its last worker failed to close. If there are many, it looks at a sample of the latter.
_RUNS_TO_SWEEP = f"""
    SELECT id FROM runs WHERE model = :model AND finished_at IS NULL AND state <> 'deleted'
    ORDER BY {RUN_STATE} IN ('cancelled', 'expired') DESC, random() LIMIT {_RUNS_PER_SWEEP}
"""

# A run is finished when it has no chunk left or, if it was cancelled or has expired, when no worker holds one.
# If another transaction gives the run more jobs meanwhile, Postgres reads the run's row again, but not its chunks.
# The condition on `round` and `total` notices that, and leaves the run open.
# A run that a command has locked is left for a later sweep, because a worker must not wait for a long retry.
# The ORDER BY makes Postgres look for a run's chunks in the index, whatever it believes about the table.
_MARK_FINISHED = f"""
    UPDATE runs SET finished_at = now() WHERE id = ANY(ARRAY(
        SELECT id FROM runs WHERE id = ANY({{run_ids}}) AND finished_at IS NULL AND state <> 'deleted' AND CASE
            WHEN {RUN_STATE} IN ('cancelled', 'expired')
            THEN NOT EXISTS (SELECT FROM chunks WHERE run_id = runs.id AND {LIVE_LEASE})
            ELSE (SELECT state FROM chunks WHERE run_id = runs.id ORDER BY state LIMIT 1) IS NULL END
            AND (round, total) = (SELECT round, total FROM runs AS seen WHERE seen.id = runs.id)
        FOR NO KEY UPDATE SKIP LOCKED))
    RETURNING {RUN_COLUMNS}, {RUN_STATE} AS run_state
"""
_MARK_FINISHED_IN_SWEEP = text(_MARK_FINISHED.format(run_ids=f"ARRAY({_RUNS_TO_SWEEP})"))
_MARK_FINISHED_OF_LIST = text(_MARK_FINISHED.format(run_ids="CAST(:runs AS bigint[])"))

_IS_FINISHED = text("SELECT finished_at IS NOT NULL FROM runs WHERE id = :run")

_ALLOW_LONG_STALL = text(f"SET LOCAL idle_in_transaction_session_timeout = '{_STALL_WITH_PARTIAL_RESULTS_S}s'")

# The first jobs are chosen by number, not by when they ended, because a job fails far sooner than it succeeds.
# Rows that were skipped as invalid have no worker, and do not count.
_HALT_IF_FAILING = f"""
    UPDATE runs SET state = 'halted' WHERE id = ANY(ARRAY(
        SELECT id FROM runs
        WHERE id = ANY(%(runs)s) AND state = 'active' AND watch_failures AND total > {WATCHED_JOBS} AND (
            SELECT count(*) FROM results
            WHERE run_id = runs.id AND number <= {WATCHED_JOBS} AND status = 'failed' AND worker <> ''
                AND {IS_CURRENT_RESULT}
        ) >= {TOO_MANY_FAILURES}
        FOR NO KEY UPDATE SKIP LOCKED))
"""


def close_runs(db: Database, model: str, run_ids: Collection[int] | None = None) -> list[StoredRun]:
    """Mark those of these runs that have ended as finished, and return them. Without `run_ids`, sweep the model's.

    Call it after the results are committed. Then, if two workers store a run's last results at once, the later of
    them sees both.
    """
    with db.transaction(stall_s=STALL_S) as connection:
        if run_ids is None:
            finished = connection.execute(_MARK_FINISHED_IN_SWEEP, {"model": model}).all()
        else:
            finished = connection.execute(_MARK_FINISHED_OF_LIST, {"runs": list(run_ids)}).all()
        stopped = {row.id: row.run_state for row in finished if row.run_state in STOPPED_STATES}
        if stopped:
            connection.execute(_ALLOW_LONG_STALL)
            store_partial_results(connection, stopped)
    return [StoredRun.from_row(row) for row in finished]


def close_stopped_run(db: Database, run: StoredRun) -> None:
    """Close a cancelled or an expired run, unless a worker still holds one of its jobs.

    Unlike `close_runs`, this waits for a process that is closing the run. It also stores the texts that a worker with
    a lapsed lease has saved since the run was closed. So the run's results are complete afterwards.
    """
    with db.transaction() as connection:
        run_state = lock_run(connection, run)
        if run_state not in STOPPED_STATES:
            return
        connection.execute(_MARK_FINISHED_OF_LIST, {"runs": [run.id]})
        if connection.scalar(_IS_FINISHED, {"run": run.id}):
            store_partial_results(connection, {run.id: run_state})


def halt_failing(db: Database, run_ids: list[int]) -> None:
    """Pause those of these runs whose first jobs have nearly all failed, unless a command is changing them."""
    db.rows(_HALT_IF_FAILING, runs=run_ids)
