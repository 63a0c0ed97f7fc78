"""Marking runs as finished, and pausing a run whose first jobs nearly all fail."""

from collections.abc import Collection

from sqlalchemy import Connection, text

from fleet.protocol.results import load_result, stopped_result
from fleet.store.database import Database
from fleet.store.results import NO_WORKER, JobResult, insert_results
from fleet.store.run_lock import lock_run
from fleet.store.runs import LIVE_LEASE, RUN_COLUMNS, RUN_STATE, STOPPED_STATES, RunState, StoredRun
from fleet.store.workers import STALL_S

WATCHED_JOBS = 200
TOO_MANY_FAILURES = 190
"""A run pauses itself once this many of its first `WATCHED_JOBS` jobs have failed."""

# A run is finished when it has no chunk left or, if it was cancelled or has expired, when no worker holds one.
# If another transaction gives the run more jobs meanwhile, Postgres reads the run's row again, but not its chunks.
# The condition on `round` and `total` notices that, and leaves the run open.
# A run that a command has locked is left for the next sweep, because a worker must not wait for a long retry.
# The ORDER BY makes Postgres look for a run's chunks in the index, whatever it believes about the table.
_MARK_FINISHED = f"""
    UPDATE runs SET finished_at = now() WHERE id = ANY(ARRAY(
        SELECT id FROM runs WHERE {{which_runs}} AND finished_at IS NULL AND state <> 'deleted' AND CASE
            WHEN {RUN_STATE} IN ('cancelled', 'expired')
            THEN NOT EXISTS (SELECT FROM chunks WHERE run_id = runs.id AND {LIVE_LEASE})
            ELSE (SELECT state FROM chunks WHERE run_id = runs.id ORDER BY state LIMIT 1) IS NULL END
            AND (round, total) = (SELECT round, total FROM runs AS seen WHERE seen.id = runs.id)
        FOR NO KEY UPDATE SKIP LOCKED))
    RETURNING {RUN_COLUMNS}, {RUN_STATE} AS run_state
"""
_MARK_FINISHED_OF_MODEL = text(_MARK_FINISHED.format(which_runs="model = :model"))
_MARK_FINISHED_OF_LIST = text(_MARK_FINISHED.format(which_runs="id = ANY(CAST(:runs AS bigint[]))"))

_PARTIAL_RESULTS = text("""
    SELECT run_id, number, (SELECT round FROM jobs j WHERE (j.run_id, j.number) = (s.run_id, s.number)), partial
    FROM snapshots s WHERE run_id = ANY(CAST(:runs AS bigint[]))
""")

# The first jobs are chosen by number, not by when they ended, because a job fails far sooner than it succeeds.
# Rows that were skipped as invalid have no worker, and do not count.
_HALT_IF_FAILING = f"""
    UPDATE runs SET state = 'halted' WHERE id = ANY(ARRAY(
        SELECT id FROM runs
        WHERE id = ANY(%(runs)s) AND state = 'active' AND watch_failures AND total > {WATCHED_JOBS} AND (
            SELECT count(*) FROM results r
            WHERE run_id = runs.id AND number <= {WATCHED_JOBS} AND status = 'failed' AND worker <> ''
                AND round = (SELECT round FROM jobs j WHERE (j.run_id, j.number) = (r.run_id, r.number))
        ) >= {TOO_MANY_FAILURES}
        FOR NO KEY UPDATE SKIP LOCKED))
"""


def close_runs(db: Database, model: str, run_ids: Collection[int] | None = None) -> list[StoredRun]:
    """Mark the model's runs that have just ended as finished, and return them. `run_ids` limits it to those runs.

    Call it after the results are committed. Then, if two workers store a run's last results at once, the later of
    them sees both.
    """
    with db.transaction(stall_s=STALL_S) as connection:
        if run_ids is None:
            finished = connection.execute(_MARK_FINISHED_OF_MODEL, {"model": model}).all()
        else:
            finished = connection.execute(_MARK_FINISHED_OF_LIST, {"runs": list(run_ids)}).all()
        stopped = {row.id: row.run_state for row in finished if row.run_state in STOPPED_STATES}
        store_partial_results(connection, stopped)
    return [StoredRun.from_row(row) for row in finished]


def close_stopped_run(db: Database, run: StoredRun) -> None:
    """Like `close_runs` for one run, but wait for a process that is closing it, so that its results are complete."""
    with db.transaction() as connection:
        lock_run(connection, run)
        for row in connection.execute(_MARK_FINISHED_OF_LIST, {"runs": [run.id]}).all():
            store_partial_results(connection, {row.id: row.run_state})


def halt_failing(db: Database, run_ids: list[int]) -> None:
    """Pause those of these runs whose first jobs have nearly all failed, unless a command is changing them."""
    db.rows(_HALT_IF_FAILING, runs=run_ids)


def store_partial_results(connection: Connection, state_by_run: dict[int, RunState]) -> None:
    """In runs that were cancelled or have expired, give each job that was handed back its saved text as its result.

    The caller must have locked the runs.
    """
    if not state_by_run:
        return
    results = []
    for run_id, number, round_number, partial in connection.execute(_PARTIAL_RESULTS, {"runs": list(state_by_run)}):
        result = stopped_result(load_result(partial), state_by_run[run_id])
        results.append(JobResult(run_id, number, round_number, result))
    insert_results(connection, NO_WORKER, results)
