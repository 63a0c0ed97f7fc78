"""Cancelling one job."""

from sqlalchemy import text

from engine.results import Result
from fleet.protocol.results import load_result
from fleet.store.closing import close_runs
from fleet.store.database import Database
from fleet.store.results import JobResult, insert_results
from fleet.store.runs import LIVE_LEASE, StoredRun

_CHUNK_OF_JOB = text(f"""
    SELECT id, round, {LIVE_LEASE} AS owned FROM chunks WHERE run_id = :run AND :number = ANY(numbers) FOR UPDATE
""")
_TELL_OWNER = text("UPDATE chunks SET cancelled = array_append(cancelled, :number) WHERE id = :chunk")
# A lapsed lease ends here, or its owner might wake and put the job back.
_TAKE_OUT = text("""
    UPDATE chunks SET numbers = array_remove(numbers, :number), state = replace(state, 'leased', 'pending')
    WHERE id = :chunk
""")
_DROP_IF_EMPTY = text("DELETE FROM chunks WHERE id = :chunk AND numbers = '{}'")
_PARTIAL = text("SELECT partial FROM snapshots WHERE run_id = :run AND number = :number")


def cancel_job(db: Database, run: StoredRun, number: int) -> bool:
    """False if the job has ended already."""
    job = {"run": run.id, "number": number}
    with db.transaction() as connection:
        # If the job moves to a new chunk while this waits for the old one's lock, a second look finds it.
        chunk = connection.execute(_CHUNK_OF_JOB, job).first() or connection.execute(_CHUNK_OF_JOB, job).first()
        if chunk is None:
            return False
        job["chunk"] = chunk.id
        if chunk.owned:
            connection.execute(_TELL_OWNER, job)
        else:
            partial = connection.scalar(_PARTIAL, job)
            outcome = load_result(partial) if partial else Result(status="cancelled")
            insert_results(connection, "", [JobResult(run.id, number, chunk.round, outcome)])
            connection.execute(_TAKE_OUT, job)
            connection.execute(_DROP_IF_EMPTY, job)
    close_runs(db, run.model)
    return True
