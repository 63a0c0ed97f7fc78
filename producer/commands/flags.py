"""The arguments that several commands share."""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic_core import from_json

from fleet.command_line.flag_groups import with_flags
from fleet.command_line.flag_text import flag_text
from fleet.command_line.terminal import say
from fleet.errors import InputError
from fleet.store.runs import Priority
from producer.export.plan import ExportPlan, Format

if TYPE_CHECKING:
    from producer.intake.order import Order

RunName = Annotated[str, typer.Argument(metavar="RUN", help="The name that `enqueue` printed.")]
JobId = Annotated[str | None, typer.Option("--job", help="Only the job with this custom_id.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Timeout = Annotated[str | None, typer.Option(help="A job's time in the batch, such as 90s.")]
Deadline = Annotated[str | None, typer.Option(help="Expire what is unfinished after this, such as 6h.")]


def _option(*names: str, help: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Generation")


def _output(*names: str, help: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Export")


def read_generation(
    max_tokens: Annotated[int | None, _option(help="Tokens in a choice.")] = None,
    temperature: Annotated[float | None, _option(help="0 is greedy.")] = None,
    top_p: Annotated[float | None, _option(help="Sample from this much of the probability.")] = None,
    top_k: Annotated[int | None, _option(help="Sample from this many tokens.")] = None,
    min_p: Annotated[float | None, _option(help="Drop tokens below this share of the likeliest.")] = None,
    repetition_penalty: Annotated[float | None, _option(help="Above 1, seen tokens are less likely.")] = None,
    json_schema: Annotated[str | None, _option(help="Answers follow this schema: JSON or @FILE.")] = None,
    n: Annotated[int | None, _option("-n", "--n", help="Choices for each job.")] = None,
    stop: Annotated[list[str] | None, _option(help="A stop string; may be repeated.")] = None,
    ignore_eos: Annotated[bool, _option("--ignore-eos", help="Go on past the model's EOS.")] = False,
    assignments: Annotated[list[str] | None, _option("--set", help="Any option, as KEY=JSON.")] = None,
) -> dict[str, Any]:
    _warn_of_backslash("--stop", "".join(stop or ()))
    flags: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "top_k": top_k}
    flags |= {"min_p": min_p, "repetition_penalty": repetition_penalty, "n": n, "stop": stop}
    flags |= {"ignore_eos": ignore_eos or None, "guided_json": _text("--json-schema", json_schema)}
    return {key: value for key, value in flags.items() if value is not None} | dict(map(_assignment, assignments or ()))


@with_flags(read_generation)
def read_order(
    options: dict[str, Any],
    file: Annotated[str, typer.Argument(help="JSONL, a JSON array or Parquet: a file, a glob, a URL, or - for stdin.")],
    model: Annotated[str | None, typer.Option("--model", "-m", help="A Hugging Face id or a folder.")] = None,
    name: Annotated[str | None, typer.Option(help="The run's name. A new name makes a new run.")] = None,
    template: Annotated[str | None, typer.Option(help="Makes the user's message of a row: Jinja or @FILE.")] = None,
    system: Annotated[str | None, typer.Option(help="The system message: Jinja or @FILE.")] = None,
    id_field: Annotated[str | None, typer.Option(help="The column with each row's id.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send text prompts as a user's message.")] = False,
    limit: Annotated[int | None, typer.Option(min=1, help="Take only the first rows.")] = None,
    skip_invalid: Annotated[bool, typer.Option("--skip-invalid", help="Export bad rows as failed.")] = False,
    seed: Annotated[int | None, typer.Option(help="Makes each row's seed.")] = None,
    priority: Annotated[Priority | None, typer.Option(help="Normal by default.")] = None,
    deadline: Deadline = None,
    timeout: Timeout = None,
) -> "Order":
    from producer.intake.order import make_order  # Slow to import, and `producer status` must be quick.

    for flag, value in (("--template", template), ("--system", system)):
        _warn_of_backslash(flag, value or "")
    of_run: Any = {"name": name, "limit": limit, "skip_invalid": skip_invalid, "seed": seed, "priority": priority}
    recipe = (_text("--template", template), _text("--system", system), id_field, chat, timeout, deadline)
    return make_order(file, options, *recipe, model=model, **of_run)


def read_plan(
    output: Annotated[str | None, _output("--output", "-o", help="The file to write, or - for stdout.")] = None,
    format: Annotated[Format | None, _output(help="By default, what the file's extension says.")] = None,
    status: Annotated[list[str] | None, _output(help="Only jobs with this status; may be repeated.")] = None,
    finish_reason: Annotated[list[str] | None, _output(help="Only choices that ended so; may be repeated.")] = None,
    per_choice: Annotated[bool, _output("--per-choice", help="A row for each choice.")] = False,
    shard_rows: Annotated[int | None, _output(help="Split the output into files of this many rows.")] = None,
) -> ExportPlan | None:
    return (
        None
        if output is None
        else ExportPlan.of(output, format, status or (), finish_reason or (), per_choice, shard_rows)
    )


def required(plan: ExportPlan | None) -> ExportPlan:
    if plan is None:
        raise InputError("Name the output with -o FILE, or with -o - for stdout.")
    return plan


def _text(flag: str, value: str | None) -> str | None:
    return None if value is None else flag_text(flag, value)


def _warn_of_backslash(flag: str, text: str) -> None:
    if "\\n" in text and "\n" not in text:
        say(f"Warning: in {flag}, \\n is a backslash and an n. For a newline, quote it as $'...\\n...' in bash.")


def _assignment(text: str) -> tuple[str, Any]:
    key, _, value = text.partition("=")
    try:
        return key, from_json(value.encode(), allow_inf_nan=False)
    except ValueError:
        raise InputError(f"""--set takes KEY=JSON, such as top_k=40 or 'stop=["\\n"]'; got {text!r}.""") from None
