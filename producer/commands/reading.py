"""The commands that follow runs and read them."""

import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated

import typer

from fleet.command_line.flag_groups import with_flags
from fleet.command_line.terminal import say
from fleet.protocol.json_text import json_line
from fleet.store.reports import Grouping
from fleet.store.runs import Progress
from fleet.streams.frames import Event
from producer.client import Client
from producer.commands import display
from producer.commands.flags import AsJson, JobId, RunName, read_plan, required
from producer.commands.spotlight import print_stream
from producer.commands.summary import conclude, explain, write_and_report
from producer.export.plan import ExportPlan
from producer.run import Run

app = typer.Typer()

_CLEAR_SCREEN = "\x1b[H\x1b[2J"

AnyRun = Annotated[str | None, typer.Argument(metavar="[RUN]", help="All runs by default.")]


@app.command()
def status(
    name: AnyRun = None,
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Repeat until the runs are done.")] = False,
) -> None:
    """Show how far a run is and how its jobs ended, or list the runs."""
    with Client() as client:
        while True:
            found = {run: run.status() for run in (client.runs() if name is None else [client.run(name)])}
            if watch and not as_json and sys.stdout.isatty():
                print(_CLEAR_SCREEN, end="")
            if name is not None:
                _print_status(*next(iter(found.items())), as_json)
            elif as_json:
                print(json_line([progress.as_dict() for progress in found.values()]), flush=True)
            else:
                display.print_runs(list(found.values()))
            for run, progress in found.items():
                if progress.halted:
                    explain(run, progress)
            waiting = {run.model: run for run, p in found.items() if not p.ended and p.state != "paused"}
            for run in waiting.values():
                run.warn_if_unserved()
            if not (watch and waiting):
                return
            time.sleep(2)


@app.command()
def wait(name: RunName) -> None:
    """Show progress until the run ends."""
    with Client() as client:
        run = client.run(name)
        run.wait()
        conclude(run)


@app.command()
def show(
    name: RunName, job: JobId = None, limit: Annotated[int, typer.Option(min=1, help="How many jobs to show.")] = 20
) -> None:
    """Print prompts and answers, for reading."""
    with Client() as client:
        run = client.run(name)
        for record in run.records(job, limit):
            display.print_job(record)
        if job is None and limit < run.total:
            say(f"These are the first {limit:,} of {run.total:,} jobs. --limit shows more.")


@app.command()
def stream(name: RunName, job: JobId = None, as_json: AsJson = False) -> None:
    """Print the text as it is generated, beginning with what is finished."""
    with Client() as client:
        run, statuses = client.run(name), set[str]()

        def events() -> Iterator[Event]:
            for event in run.stream(job):
                statuses.add(event.get("status", "succeeded"))
                yield event

        if as_json:
            for event in events():
                print(json_line(event), flush=True)
        else:
            print_stream(events(), one_job=job is not None)
        if (progress := run.status()).halted:
            explain(run, progress)
        if progress.halted or statuses != {"succeeded"}:
            raise typer.Exit(1)


@app.command()
@with_flags(read_plan)
def export(plan: ExportPlan | None, name: RunName) -> None:
    """Write the results, in input order."""
    with Client() as client:
        write_and_report(client.run(name), required(plan))


@app.command()
def usage(
    name: AnyRun = None, by: Annotated[Grouping, typer.Option(help="What a row sums.")] = "run", as_json: AsJson = False
) -> None:
    """Show tokens and workers' time."""
    with Client() as client:
        rows = client.usage(name, by)
    if as_json:
        print(json_line(display.usage_report(rows, by)))
    else:
        display.print_usage(rows, by)


def _print_status(run: Run, progress: Progress, as_json: bool) -> None:
    details = run.details()
    if as_json:
        print(json_line(progress.as_dict() | asdict(details)), flush=True)
    else:
        display.print_run(progress, details)
