"""The flags that `producer run` and `producer export` share, and the plan that they make."""

from typing import Annotated, Any

import typer

from fleet.errors import InputError
from producer.export.plan import ExportPlan, Format


def _export_flag(description: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=description, metavar=metavar, rich_help_panel="Export")


def read_export_flags(
    output: Annotated[
        str | None, _export_flag("The file to write, or - for stdout.", "--output", "-o", metavar="FILE")
    ] = None,
    format: Annotated[Format | None, _export_flag("By default, the file's extension chooses it.")] = None,
    status: Annotated[
        list[str] | None, _export_flag("Only the jobs with this status. May be repeated.", metavar="STATUS")
    ] = None,
    finish_reason: Annotated[
        list[str] | None, _export_flag("Only the choices with this finish reason. May be repeated.", metavar="REASON")
    ] = None,
    per_choice: Annotated[bool, _export_flag("Write a row for each choice, not each job.", "--per-choice")] = False,
    shard_rows: Annotated[int | None, _export_flag("Split the output into files of this many rows.")] = None,
    with_prompt: Annotated[
        bool, _export_flag("Add rendered_prompt, the exact text that the model saw.", "--with-prompt")
    ] = False,
) -> ExportPlan | None:
    if output is None:
        return None
    statuses = status or ()
    finish_reasons = finish_reason or ()
    return ExportPlan.from_arguments(output, format, statuses, finish_reasons, per_choice, shard_rows, with_prompt)


def require_output(plan: ExportPlan | None) -> ExportPlan:
    if plan is None:
        raise InputError("Name the output with -o FILE, or with -o - for stdout.", code="invalid_argument")
    return plan
