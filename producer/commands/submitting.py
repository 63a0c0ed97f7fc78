"""The commands that take rows."""

import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from fleet.command_line.engine_flags import EngineFlags, typed_engine_flags
from fleet.command_line.flag_groups import with_flags
from fleet.command_line.terminal import examples, plural, say
from fleet.errors import InputError
from fleet.protocol.json_text import json_line
from producer.client import Client
from producer.commands import display
from producer.commands.flags import AsJson, read_order, read_plan, required
from producer.commands.summary import conclude, write_and_report
from producer.export.plan import ExportPlan
from producer.run import Run

if TYPE_CHECKING:
    from producer.intake.order import Order

app = typer.Typer()

DryRun = Annotated[bool, typer.Option("--dry-run", help="Only show the first jobs: 3, or --limit.")]


@app.command("run", epilog=examples("producer run questions.jsonl -m MODEL --template '{{ question }}' -o out.jsonl"))
@with_flags(read_order, read_plan, EngineFlags)
def run_rows(
    order: "Order", plan: ExportPlan | None, flags: EngineFlags, context: typer.Context, dry_run: DryRun = False
) -> None:
    """Start what is missing, enqueue, show progress, export, and stop what was started."""
    with Client(engine_flags=typed_engine_flags(context, flags, order.model)) as client:
        if dry_run:
            display.print_preview(client.preview(order))
            return
        required(plan).check_spares(order.source.local_files())
        run = _submit(client, order)
        try:
            # Only the operator chooses what a worker loads: a model that the rows name is not started.
            run.wait(start_workers=bool(order.model))
        except InputError:
            if run.is_new:  # The model cannot be loaded, and the run's name should be free for the next try.
                run.delete(only_unstarted=True)
            raise
        except KeyboardInterrupt:
            say(f"Interrupted. The same command goes on with {run.name} where it was.")
            raise
        write_and_report(run, required(plan))
        conclude(run)


@app.command(epilog=examples("producer enqueue jobs.jsonl -m MODEL --name first"))
@with_flags(read_order)
def enqueue(order: "Order", dry_run: DryRun = False) -> None:
    """Check the rows, put their jobs on the queue and print the run's name."""
    with Client() as client:
        if dry_run:
            display.print_preview(client.preview(order))
            return
        run = _submit(client, order)
        print(run.name)
        if not run.status().ended:
            run.warn_if_unserved()


@app.command()
@with_flags(read_order)
def count(order: "Order", as_json: AsJson = False) -> None:
    """Count the rows' tokens, and name those that would not fit. This loads no weights."""
    with Client() as client:
        found = client.count(order)
    if as_json:
        print(json_line(asdict(found)))
    else:
        display.print_count(found)


def _submit(client: Client, order: "Order") -> Run:
    run = client.submit(order)
    if run.is_new:
        say(f"Enqueued {plural(run.total, 'job')} as the run {run.name}.")
        return run
    progress = run.status()
    facts = f"{progress.state}: {display.describe_counts(progress)}"
    say(f"This work is already the run {run.name} ({facts}), so nothing was added. A new --name repeats it.")
    if progress.ended and progress.counts["succeeded"] < run.total:
        say(f"To redo what did not succeed: producer retry {shlex.quote(run.name)}")
    return run
