"""Reads how far runs are, with a few statements for any number of them."""

from collections.abc import Sequence

from fleet.store.database import Database
from fleet.store.runs import STOPPED_STATES, Progress, StoredRun, progress_of_runs, runs_with_saved_text


def read_statuses(db: Database, runs: Sequence[StoredRun]) -> list[Progress]:
    """Return the progress of those runs that have not been deleted, oldest first.

    A run may be cancelled or expire while no worker is alive. Its saved partial texts then become results here.
    """
    statuses = progress_of_runs(db, runs)
    stopped_runs = [progress.run for progress in statuses if progress.run_state in STOPPED_STATES]
    runs_to_close = runs_with_saved_text(db, stopped_runs)
    if not runs_to_close:
        return statuses
    from fleet.store.closing import close_stopped_run  # It imports SQLAlchemy, and `producer status` must be quick.

    for run in runs_to_close:
        close_stopped_run(db, run)
    return progress_of_runs(db, runs)
