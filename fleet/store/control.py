"""What a user can do to a run. Each changes one row, which the owners of its jobs read when they renew."""

from fleet.store.database import Database
from fleet.store.runs import RUN_STATE, RunState, StoredRun

_PURGED_AT_ONCE = 100_000

# Resuming a run that paused itself says that its failures are accepted.
_CHANGE = f"""
    UPDATE runs SET state = %(state)s, watch_failures = watch_failures AND state <> 'halted'
    WHERE id = %(run)s AND finished_at IS NULL AND {RUN_STATE} IN ('active', 'paused', 'halted') RETURNING id
"""

# No run's own name has a colon.
_HIDE = "UPDATE runs SET state = 'deleted', name = ':' || id, work = '' WHERE id = %(run)s"
_UNSTARTED = """
    AND NOT EXISTS (SELECT FROM usage WHERE run_id = %(run)s AND worker <> '')
    AND NOT EXISTS (SELECT FROM chunks WHERE run_id = %(run)s AND attempt > 0)
"""


def change_state(db: Database, run: StoredRun, state: RunState) -> bool:
    """False if the run has ended already."""
    return bool(db.rows(_CHANGE, run=run.id, state=state))


def delete_run(db: Database, run: StoredRun, *, only_unstarted: bool = False) -> None:
    """The run is gone at once. Its rows go afterwards, with any that an interrupted delete has left."""
    db.rows(_HIDE + _UNSTARTED * only_unstarted, run=run.id)
    for run_id, total in db.rows("SELECT id, total FROM runs WHERE state = 'deleted'"):
        # Chunks first: every write is fenced by one. In id order, as workers lock them.
        chunks = "SELECT id FROM chunks WHERE run_id = %(run)s ORDER BY id FOR UPDATE"
        db.rows(f"DELETE FROM chunks WHERE id IN ({chunks})", run=run_id)
        for first in range(1, total + 1, _PURGED_AT_ONCE):
            for table in ("results", "snapshots", "jobs"):
                purge = f"DELETE FROM {table} WHERE run_id = %(run)s AND number >= %(first)s AND number < %(end)s"
                db.rows(purge, run=run_id, first=first, end=first + _PURGED_AT_ONCE)
        db.rows("DELETE FROM runs WHERE id = %(run)s", run=run_id)
