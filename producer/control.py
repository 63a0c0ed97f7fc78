"""The commands that stop, hold and remove runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer

from fleet.connection import connect
from fleet.errors import InputError
from fleet.settings import Settings
from fleet.store.control import change_state, delete_run
from fleet.store.database import Database
from fleet.store.records import find_job
from fleet.store.runs import Run, RunState, find_run, read_progress
from fleet.terminal import say
from producer.flags import JobId, RunName

app = typer.Typer()


@app.command()
def cancel(name: RunName, job: JobId = None) -> None:
    """End a run, or one job. Finished results and partial text are kept."""
    if job is None:
        _change(name, "cancelled", "is cancelled")
        return
    from fleet.store.cancelling import cancel_job  # SQLAlchemy is slow to import, and `status` must be quick.

    with opened(name) as (db, run):
        say(f"The job {job} {'is cancelled' if cancel_job(db, run, find_job(db, run, job)) else 'has ended already'}.")


@app.command()
def pause(name: RunName) -> None:
    """Hold a run. Its running jobs are saved with their tokens."""
    _change(name, "paused", "is paused")


@app.command()
def resume(name: RunName) -> None:
    """Go on with a paused run."""
    _change(name, "active", "goes on")


@app.command()
def delete(name: RunName) -> None:
    """Stop a run, and remove it with its results."""
    with opened(name) as (db, run):
        delete_run(db, run)
        say(f"The run {name} is deleted.")


@contextmanager
def opened(name: str) -> Iterator[tuple[Database, Run]]:
    with connect(Settings.from_environment(), with_redis=False) as fleet:
        yield fleet.db, find_run(fleet.db, name)


def _change(name: str, state: RunState, news: str) -> None:
    with opened(name) as (db, run):
        if change_state(db, run, state):
            say(f"The run {name} {news}.")
            return
        ended = f"The run {name} has ended already ({read_progress(db, run).state})."
        if state != "cancelled":
            raise InputError(f"{ended} To do its work again, enqueue the file with a new --name.")
        say(ended)
