"""The `producer` command. Heavy libraries are imported only where needed, so that `status` is quick."""

import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fleet.connection import Fleet, connect
from fleet.errors import InputError
from fleet.flag_groups import with_flags
from fleet.json_text import json_line
from fleet.local.workers import LocalWorkers
from fleet.settings import Settings
from fleet.store import records, runs
from fleet.store.control import delete_run
from fleet.store.database import Database
from fleet.store.runs import Progress, Run
from fleet.streams.frames import Event
from fleet.terminal import new_app, run_app, say
from producer import control, display
from producer.control import opened
from producer.export import STDOUT, check_target, export_jsonl
from producer.flags import JobId, RunName, read_order
from producer.progress import wait_for
from producer.supply import Supply

if TYPE_CHECKING:
    from producer.intake.enqueue import Order

app = new_app("Turn a file of prompts into a dataset.")
app.add_typer(control.app)

_CLEAR_SCREEN = "\x1b[H\x1b[2J"

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Target = Annotated[str, typer.Option("--output", "-o", help="The JSONL file to write, or - for stdout.")]
Format = Annotated[Literal["jsonl"], typer.Option("--format", help="The export's format.")]


@app.command("run")
@with_flags(read_order)
def run_file(order: "Order", output: Target, _: Format = "jsonl") -> None:
    """Start what is missing, enqueue, show progress, export, and stop what was started."""
    check_target(output, source=order.path)
    with ExitStack() as stack:
        fleet, run, is_new = _enqueue(order, stack)
        # Only the operator chooses what a worker loads: a model that the rows name is not started.
        own = LocalWorkers(fleet.home, run.model, temporary=True) if fleet.home and order.model else None
        fleet.db.patient = True
        try:
            progress = wait_for(fleet.db, run, Supply(fleet.db, run.model, own))
        except InputError:
            if is_new:  # The model cannot be loaded, and the run's name should be free for the next try.
                delete_run(fleet.db, run, only_unstarted=True)
            raise
        except KeyboardInterrupt:
            say(f"Interrupted. The same command goes on with {run.name} where it was.")
            raise
        finally:
            if own:
                own.stop()
        _export(fleet.db, run, output)
        _conclude(fleet.db, progress)


@app.command()
@with_flags(read_order)
def enqueue(order: "Order") -> None:
    """Check a file, put its jobs on the queue and print the run's name."""
    with ExitStack() as stack:
        fleet, run, _ = _enqueue(order, stack)
        print(run.name)
        if not runs.read_progress(fleet.db, run).ended:
            Supply(fleet.db, run.model).check()


@app.command()
def status(
    name: Annotated[str | None, typer.Argument(metavar="[RUN]", help="All runs by default.")] = None,
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Repeat until the runs are done.")] = False,
) -> None:
    """Show how far a run is, or list the runs."""
    with connect(Settings.from_environment(), with_redis=False) as fleet:
        while True:
            chosen = runs.list_runs(fleet.db) if name is None else [runs.find_run(fleet.db, name)]
            found = [_current(fleet.db, run) for run in chosen]
            if watch and not as_json and sys.stdout.isatty():
                print(_CLEAR_SCREEN, end="")
            if as_json:
                print(json_line([p.as_dict() for p in found] if name is None else found[0].as_dict()), flush=True)
            elif name is None:
                display.print_runs(found)
            else:
                display.print_run(found[0])
            for progress in found:
                if progress.halted:
                    _explain(fleet.db, progress)
            open_models = sorted({p.run.model for p in found if not p.ended and p.state != "paused"})
            for model in open_models:
                Supply(fleet.db, model).check()
            if not (watch and open_models):
                return
            time.sleep(2)


@app.command()
def wait(name: RunName) -> None:
    """Show progress until the run ends."""
    with opened(name) as (db, run):
        db.patient = True
        _conclude(db, wait_for(db, run, Supply(db, run.model)))


@app.command()
def show(
    name: RunName, job: JobId = None, limit: Annotated[int, typer.Option(min=1, help="How many jobs to show.")] = 20
) -> None:
    """Print prompts and answers, for reading."""
    from fleet.jobs import Request

    with opened(name) as (db, run):
        _current(db, run)
        first, count = (1, min(limit, run.total)) if job is None else (records.find_job(db, run, job), 1)
        for record in records.read_records(db, run, range(first, first + count)):
            request = records.read_request(db, run, record.number)
            display.print_job(record, Request.loads(request).prompt if request else None)
        if job is None and count < run.total:
            say(f"These are the first {count:,} of {run.total:,} jobs. --limit shows more.")


@app.command()
def stream(name: RunName, job: JobId = None, as_json: AsJson = False) -> None:
    """Print the text as it is generated, beginning with what is finished."""
    from producer.follow import follow

    with connect(Settings.from_environment()) as fleet:
        run = runs.find_run(fleet.db, name)
        _current(fleet.db, run)
        fleet.db.patient = True
        statuses: set[str] = set()

        def events() -> Iterator[Event]:
            for event in follow(fleet, run, job, Supply(fleet.db, run.model).check):
                statuses.add(event.get("status", "succeeded"))
                yield event

        if as_json:
            for event in events():
                print(json_line(event), flush=True)
        else:
            display.print_stream(events(), one_job=job is not None)
        if (progress := runs.read_progress(fleet.db, run)).halted:
            _explain(fleet.db, progress)
        if progress.halted or statuses != {"succeeded"}:
            raise typer.Exit(1)


@app.command()
def export(name: RunName, output: Target, _: Format = "jsonl") -> None:
    """Write one line for each job, in input order."""
    check_target(output)
    with opened(name) as (db, run):
        _export(db, run, output)


def _enqueue(order: "Order", stack: ExitStack) -> tuple[Fleet, Run, bool]:
    from producer.intake.enqueue import checked, enqueue

    with checked(order) as spool:
        fleet = stack.enter_context(connect(Settings.from_environment()))
        run, is_new = enqueue(fleet, order, spool)
    if is_new:
        say(f"Enqueued {run.total:,} jobs as the run {run.name}.")
    else:
        progress = runs.read_progress(fleet.db, run)
        facts = f"{progress.state}: {display.describe_counts(progress)}"
        say(f"This work is already the run {run.name} ({facts}), so nothing was added. A new --name repeats it.")
    return fleet, run, is_new


def _current(db: Database, run: Run) -> Progress:
    """The run's progress. If it was stopped while no worker lived, its saved texts become results first."""
    progress = runs.read_progress(db, run)
    if progress.run_state not in ("cancelled", "expired") or not runs.has_saved_text(db, run):
        return progress
    from fleet.store.closing import close_runs

    close_runs(db, run.model)
    return runs.read_progress(db, run)


def _export(db: Database, run: Run, output: str) -> None:
    progress = _current(db, run)
    export_jsonl(db, run, output)
    if output != STDOUT:
        say(f"Wrote {run.total:,} rows to {output}.")
    if not progress.ended:
        say(f"The run is not finished: {display.describe_counts(progress)}.")


def _explain(db: Database, progress: Progress) -> None:
    if progress.halted:
        resume = f"producer resume {shlex.quote(progress.run.name)}"
        say(f"{progress.run.name} paused itself, because nearly all its first jobs failed. To go on anyway: {resume}")
    if progress.counts["failed"] and (record := records.first_failure(db, progress.run)) and record.outcome.error:
        say(f"The first failure is job {record.custom_id}: {record.outcome.error.message}")


def _conclude(db: Database, progress: Progress) -> None:
    run = progress.run
    progress = _current(db, run)
    say(f"{run.name}: {display.describe_counts(progress)}; {progress.completion_tokens:,} tokens out.")
    _explain(db, progress)
    say(f"To read it: producer show {shlex.quote(run.name)}")
    if progress.counts["succeeded"] < run.total:
        raise typer.Exit(1)


def main() -> None:
    run_app(app, "producer")
