"""The commands that stop, hold, redo and remove runs."""

import json
import shlex
import sys
from typing import Annotated, Any

import typer

from fleet.command_line.flag_groups import with_flags
from fleet.command_line.flag_text import flag_text
from fleet.command_line.terminal import say
from fleet.errors import InputError
from producer.client import Client
from producer.commands.flags import Deadline, JobId, RunName, Timeout, read_generation

app = typer.Typer()


@app.command()
def cancel(name: RunName, job: JobId = None) -> None:
    """End a run, or one job. Finished results and partial text are kept."""
    with Client() as client:
        what = f"The run {name}" if job is None else f"The job {job}"
        say(f"{what} {'is cancelled' if client.run(name).cancel(job) else 'has ended already'}.")


@app.command()
def pause(name: RunName) -> None:
    """Hold a run. Its running jobs are saved with their tokens."""
    with Client() as client:
        client.run(name).pause()
        say(f"The run {name} is paused.")


@app.command()
def resume(name: RunName) -> None:
    """Go on with a paused run."""
    with Client() as client:
        client.run(name).resume()
        say(f"The run {name} goes on.")


@app.command()
@with_flags(read_generation)
def retry(
    options: dict[str, Any],
    name: RunName,
    finish_reason: Annotated[list[str] | None, typer.Option(help="Redo the choices that ended so.")] = None,
    ids: Annotated[
        str | None, typer.Option(metavar="FILE", help="Redo these jobs: an id or a row on each line.")
    ] = None,
    reseed: Annotated[bool, typer.Option("--reseed", help="Draw other random numbers.")] = False,
    timeout: Timeout = None,
    deadline: Deadline = None,
) -> None:
    """Queue again what did not succeed, or what is named, and keep the rest. Options override the rows' own."""
    from producer.intake.order import read_options  # Slow to import, and `producer status` must be quick.

    read_options(options)
    named, reasons = None if ids is None else _read_ids(ids), list[Any](finish_reason or ())
    with Client() as client:
        run = client.run(name)
        count = run.retry(
            finish_reason=reasons, ids=named, reseed=reseed, deadline=deadline, timeout=timeout, **options
        )
        if not count:
            say(f"{name} has nothing of that kind to retry.")
            return
        say(f"Queued {count:,} jobs of {name} again. To follow them: producer wait {shlex.quote(name)}")
        if (named or "length" in reasons or "stop" in reasons) and not (reseed or options):
            say("Warning: with the same seeds and options, they will most likely give the same text. See --reseed.")
        run.warn_if_unserved()


@app.command()
def delete(name: RunName) -> None:
    """Stop a run, and remove it with its results."""
    with Client() as client:
        client.run(name).delete()
        say(f"The run {name} is deleted.")


def _read_ids(file: str) -> list[str]:
    """A line is an id, an id in JSON's quotes, or an exported row."""
    text = sys.stdin.read() if file == "-" else flag_text("--ids", f"@{file.removeprefix('@')}")
    ids = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        try:
            value = json.loads(line) if line.startswith(("{", '"')) else line
            ids.append(str(value.get("job_id") or value["custom_id"]) if isinstance(value, dict) else value)
        except (ValueError, KeyError):
            raise InputError(f"Line {number} of {file} is neither an id nor a row with a custom_id.") from None
    return [custom_id for custom_id in ids if custom_id]
