"""Rows, and how to make a run of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engine.errors import RequestError
from engine.options import Options, parse_options
from fleet.durations import Duration, parse_duration
from fleet.errors import InputError
from fleet.store.runs import PRIORITIES
from producer.intake.source import Rows, RowSource

_MOST_NAME_CHARACTERS = 200


@dataclass(frozen=True, slots=True)
class Recipe:
    """What makes a job of each row."""

    defaults: Options
    chat: bool = False
    template: str | None = None
    system: str | None = None
    id_field: str | None = None

    def __post_init__(self) -> None:
        for flag, source in (("--template", self.template), ("--system", self.system)):
            if source is not None:
                from producer.intake.templates import check_template

                check_template(flag, source, needs_a_column=flag == "--template")


@dataclass(frozen=True, slots=True)
class Order:
    source: RowSource
    recipe: Recipe
    model: str | None = None
    name: str | None = None
    seed: int | None = None
    timeout_s: float | None = None
    limit: int | None = None
    skip_invalid: bool = False
    priority: str | None = None
    deadline_s: float | None = None

    def __post_init__(self) -> None:
        name = self.name
        if name is not None and (":" in name or not name.isprintable() or not 0 < len(name) <= _MOST_NAME_CHARACTERS):
            raise InputError(f"A run's name has 1 to {_MOST_NAME_CHARACTERS} printable characters, and no colon.")
        if self.priority not in (None, *PRIORITIES):
            raise InputError(f"The priority is one of {', '.join(PRIORITIES)}; got {self.priority!r}.")
        if self.limit is not None and self.limit < 1:
            raise InputError(f"The limit must be 1 or more; got {self.limit}.")
        if self.seed is not None and not 0 <= self.seed < 2**63:
            raise InputError(f"A run's seed is from 0 to 2**63 - 1; got {self.seed}.")


def read_options(given: Mapping[str, Any]) -> Options:
    try:
        return parse_options(given)
    except RequestError as error:
        raise InputError(f"An option is invalid: {error}.") from None


def make_order(
    rows: Rows,
    options: Mapping[str, Any],
    template: str | None = None,
    system: str | None = None,
    id_field: str | None = None,
    chat: bool = False,
    timeout: Duration = None,
    deadline: Duration = None,
    **others: Any,
) -> Order:
    """From what a user wrote. `others` are fields of `Order`."""
    recipe = Recipe(read_options(options), chat, template, system, id_field)
    return Order(
        RowSource(rows), recipe, timeout_s=parse_duration(timeout), deadline_s=parse_duration(deadline), **others
    )
