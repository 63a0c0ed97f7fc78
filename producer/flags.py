"""The arguments that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from pydantic_core import from_json

from engine.errors import RequestError
from fleet.durations import parse_duration
from fleet.errors import InputError
from fleet.flag_text import flag_text

if TYPE_CHECKING:
    from producer.intake.enqueue import Order

RunName = Annotated[str, typer.Argument(metavar="RUN", help="The name that `enqueue` printed.")]
JobId = Annotated[str | None, typer.Option("--job", help="Only the job with this custom_id.")]
Priority = Literal["high", "normal", "low"]


def _default(*names: str, help: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Defaults, which a row overrides")


def read_order(
    file: Annotated[Path, typer.Argument(help="A JSONL file, with one job on each line.")],
    model: Annotated[str | None, typer.Option("--model", "-m", help="A Hugging Face id or a folder.")] = None,
    name: Annotated[str | None, typer.Option(help="The run's name. A new name makes a new run.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send text prompts as a user's message.")] = False,
    limit: Annotated[int | None, typer.Option(min=1, help="Take only the first rows.")] = None,
    skip_invalid: Annotated[bool, typer.Option("--skip-invalid", help="Export bad rows as failed.")] = False,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="Makes each row's seed.")] = None,
    priority: Annotated[Priority | None, typer.Option(help="Normal by default.")] = None,
    deadline: Annotated[str | None, typer.Option(help="Expire what is unfinished after this, such as 6h.")] = None,
    timeout: Annotated[str | None, _default(help="A job's time in the batch, such as 90s.")] = None,
    max_tokens: Annotated[int | None, _default(help="Tokens in a choice.")] = None,
    temperature: Annotated[float | None, _default(help="0 is greedy.")] = None,
    top_p: Annotated[float | None, _default(help="Sample from this much of the probability.")] = None,
    top_k: Annotated[int | None, _default(help="Sample from this many tokens.")] = None,
    min_p: Annotated[float | None, _default(help="Drop tokens below this share of the likeliest.")] = None,
    repetition_penalty: Annotated[float | None, _default(help="Above 1, seen tokens are less likely.")] = None,
    json_schema: Annotated[str | None, _default(help="Answers follow this schema: JSON or @FILE.")] = None,
    n: Annotated[int | None, _default("-n", "--n", help="Choices for each job.")] = None,
    stop: Annotated[list[str] | None, _default(help="A stop string; may be repeated.")] = None,
    ignore_eos: Annotated[bool, _default("--ignore-eos", help="Go on past the model's EOS.")] = False,
    assignments: Annotated[list[str] | None, _default("--set", help="Any option, as KEY=JSON.")] = None,
) -> "Order":
    # These are slow to import, and `producer status` must be quick.
    from engine.options import parse_options
    from producer.intake.enqueue import Order
    from producer.intake.rows import Recipe

    flags: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "top_k": top_k}
    flags |= {"n": n, "stop": stop, "ignore_eos": ignore_eos or None}
    flags |= {"min_p": min_p, "repetition_penalty": repetition_penalty}
    flags |= {"guided_json": None if json_schema is None else flag_text("--json-schema", json_schema)}
    given = {key: value for key, value in flags.items() if value is not None}
    try:
        defaults = parse_options(given | dict(map(_assignment, assignments or ())))
    except RequestError as error:
        raise InputError(f"A flag is invalid: {error}.".replace("guided_json", "--json-schema")) from None
    timeout_s, deadline_s = parse_duration(timeout), parse_duration(deadline)
    return Order(file, Recipe(defaults, chat), model, name, seed, timeout_s, limit, skip_invalid, priority, deadline_s)


def _assignment(text: str) -> tuple[str, Any]:
    key, _, value = text.partition("=")
    try:
        return key, from_json(value, allow_inf_nan=False)
    except ValueError:
        raise InputError(f"""--set takes KEY=JSON, such as top_k=40 or 'stop=["\\n"]'; got {text!r}.""") from None
