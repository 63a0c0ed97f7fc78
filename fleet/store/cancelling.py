"""Cancelling one job. To cancel a whole run, see `control.py`."""

from contextlib import suppress
from typing import Any

from sqlalchemy import Connection, Row, text

from engine.results import Result
from fleet.money import Prices
from fleet.protocol.results import load_result
from fleet.store.closing import close_runs
from fleet.store.database import Database
from fleet.store.results import NO_WORKER, JobResult, insert_results
from fleet.store.run_lock import lock_run
from fleet.store.runs import LIVE_LEASE, STOPPED_STATES, StoredRun, run_deleted_error

# The lock keeps a worker from claiming the chunk, or from storing the job's result, until the cancellation commits.
_LOCK_CHUNK_OF_JOB = text(f"""
    SELECT id, round, {LIVE_LEASE} AS is_leased FROM chunks WHERE run_id = :run AND :number = ANY(numbers) FOR UPDATE
""")

# The lease holder reads this list when it next renews its lease, and then ends the job itself.
_ASK_LEASE_HOLDER_TO_CANCEL = text("UPDATE chunks SET cancelled = array_append(cancelled, :number) WHERE id = :chunk")

# This also ends a lease that has lapsed. Otherwise its holder might wake up and put the job back into the chunk.
_REMOVE_JOB_FROM_CHUNK = text("""
    UPDATE chunks SET numbers = array_remove(numbers, :number), state = replace(state, 'leased', 'pending')
    WHERE id = :chunk
""")

_DELETE_CHUNK_IF_EMPTY = text("DELETE FROM chunks WHERE id = :chunk AND numbers = '{}'")

_PARTIAL_RESULT = text("SELECT partial, prices FROM snapshots WHERE run_id = :run AND number = :number")


def cancel_job(db: Database, run: StoredRun, number: int) -> bool:
    """Cancel the job at once, or ask the worker that runs it to. Return False if the job has ended already."""
    with db.transaction() as connection:
        run_state = lock_run(connection, run)
        if run_state == "deleted":
            raise run_deleted_error(run)
        chunk = _lock_chunk_of_job(connection, run, number)
        if chunk is None:
            return False
        if chunk.is_leased:
            connection.execute(_ASK_LEASE_HOLDER_TO_CANCEL, {"chunk": chunk.id, "number": number})
        elif run_state in STOPPED_STATES:
            return False  # The job has ended with its run.
        else:
            result, prices = _cancelled_result(connection, run, number)
            insert_results(connection, NO_WORKER, [JobResult(run.id, number, chunk.round, result)], prices)
            connection.execute(_REMOVE_JOB_FROM_CHUNK, {"chunk": chunk.id, "number": number})
            connection.execute(_DELETE_CHUNK_IF_EMPTY, {"chunk": chunk.id})
    close_runs(db, run.model, [run.id])
    return True


def _lock_chunk_of_job(connection: Connection, run: StoredRun, number: int) -> Row[Any] | None:
    job = {"run": run.id, "number": number}
    chunk = connection.execute(_LOCK_CHUNK_OF_JOB, job).first()
    if chunk is None:
        # The job may have moved to a new chunk while the first look waited for the old chunk's lock.
        chunk = connection.execute(_LOCK_CHUNK_OF_JOB, job).first()
    return chunk


def _cancelled_result(connection: Connection, run: StoredRun, number: int) -> tuple[Result, Prices | None]:
    """A job that a worker has handed back keeps the text that it had by then, at that worker's prices."""
    saved = connection.execute(_PARTIAL_RESULT, {"run": run.id, "number": number}).first()
    if saved:
        prices = Prices(*saved.prices) if saved.prices else None
        with suppress(ValueError, KeyError, TypeError):  # A text that cannot be read counts as absent.
            return load_result(saved.partial), prices
    return Result(status="cancelled"), None
