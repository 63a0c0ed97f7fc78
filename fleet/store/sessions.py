"""A session is a run that grows by a job for each step."""

from fleet.errors import InputError
from fleet.store.database import Database
from fleet.store.runs import RUN_COLUMNS, StoredRun

_OPEN = f"""
    INSERT INTO runs (name, work, model, options, seed, total, priority, session, watch_failures, finished_at)
    VALUES (%(name)s, '', %(model)s, %(options)s, %(seed)s, 0, 0, 'open', false, now())
    ON CONFLICT (name) DO UPDATE SET model = excluded.model RETURNING {RUN_COLUMNS}
"""

# Like a dead worker's chunks, a step is `recovered`: it goes first, and even a full worker takes it.
_ADD_STEP = """
    WITH run AS (
        UPDATE runs SET total = %(number)s, finished_at = NULL
        WHERE id = %(run)s AND total = %(number)s - 1 AND state IN ('active', 'paused') RETURNING id
    ), job AS (
        INSERT INTO jobs (run_id, number, line, custom_id, seed, input, request)
        SELECT id, %(number)s, %(number)s, '"' || %(number)s || '"', %(seed)s, %(input)s, %(request)s FROM run
    ), chunk AS (
        INSERT INTO chunks (run_id, numbers, recovered, prefers)
        SELECT id, ARRAY[%(number)s::int], true, %(worker)s FROM run
    )
    SELECT 1 FROM runs WHERE id = %(run)s AND state IN ('active', 'paused')
"""

_WORKER = "SELECT worker FROM results WHERE run_id = %(run)s AND number = %(number)s"
_CLOSE = "UPDATE runs SET session = 'closed' WHERE id = %(run)s"
_STILL_OPEN = "SELECT name FROM runs WHERE name = ANY(%(names)s) AND session = 'open' AND state <> 'cancelled'"


def open_session(db: Database, name: str, model: str, options: str, seed: int) -> StoredRun:
    return StoredRun(*db.rows(_OPEN, name=name, model=model, options=options, seed=seed)[0])


def add_step(db: Database, run: StoredRun, seed: int, row: str, request: str, worker: str | None) -> None:
    """The step is the run's last job, and `run` counts it already."""
    if not db.rows(_ADD_STEP, run=run.id, number=run.total, seed=seed, input=row, request=request, worker=worker):
        raise InputError(f"The session {run.name} was cancelled or deleted. Restore its state in a new one.")


def worker_of_step(db: Database, run: StoredRun) -> str | None:
    return next((worker for (worker,) in db.rows(_WORKER, run=run.id, number=run.total) if worker), None)


def close_session(db: Database, run: StoredRun) -> None:
    db.rows(_CLOSE, run=run.id)


def still_open(db: Database, names: list[str]) -> set[str]:
    return {name for (name,) in db.rows(_STILL_OPEN, names=names)}
