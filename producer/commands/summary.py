"""What the commands say when a run has ended or been exported."""

import shlex

import typer

from fleet.command_line.terminal import say
from fleet.store.runs import Progress
from producer.commands import display
from producer.export.plan import ExportPlan
from producer.run import Run


def write_and_report(run: Run, plan: ExportPlan) -> None:
    progress = run.status()
    done = run.write(plan)
    if done.files:
        more = f" and {len(done.files) - 1:,} more" * (len(done.files) > 1)
        say(f"Wrote {done.rows:,} rows to {done.files[0]}{more}.")
    if plan.format == "sft":
        say(f"Left out {done.left_out:,} choices that did not end with stop, or have no text prompt.")
    elif done.left_out:
        say(f"Left out {done.left_out:,} jobs that have no choice.")
    if not progress.ended:
        say(f"The run is not finished: {display.describe_counts(progress)}.")


def conclude(run: Run) -> None:
    progress, details, name = run.status(), run.details(), shlex.quote(run.name)
    say(f"{run.name}: {display.describe_counts(progress)}; {progress.completion_tokens:,} tokens out.")
    explain(run, progress)
    for warning in details.warnings:
        say(f"Warning: {warning}")
    if cut := details.finish_reasons.get("length"):
        say(f"{cut:,} choices were cut off. To redo them: producer retry {name} --finish-reason length --max-tokens N")
    say(f"To read it: producer show {name}")
    if progress.counts["succeeded"] < run.total:
        raise typer.Exit(1)


def explain(run: Run, progress: Progress) -> None:
    if progress.halted:
        resume = f"producer resume {shlex.quote(run.name)}"
        say(f"{run.name} paused itself, because nearly all its first jobs failed. To go on anyway: {resume}")
    if progress.counts["failed"] and (first := run.first_failure()) and first.error:
        say(f"The first failure is job {first.custom_id}: {first.error.message}")
