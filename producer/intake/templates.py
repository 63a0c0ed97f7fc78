"""Renders the Jinja templates of --template and --system, in a sandbox, with a row's columns as variables."""

import re
from functools import lru_cache
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, UndefinedError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic_core import from_json

from engine.errors import RequestError
from fleet.errors import InputError

_PRINTS_NULL = "it would print a null; test for one with {% if COLUMN %}, or write {{ COLUMN or '' }}"
_PRINTS_METHOD = "it would print a method; write a key such as items or values as COLUMN['items']"
_MOST_COLUMNS_LISTED = 20


class _NullColumn(Undefined):
    """Stands for a column that is null. A filter would turn a plain None into the text "None"."""

    def __str__(self) -> str:
        raise ValueError(_PRINTS_NULL)

    def __eq__(self, other: object) -> bool:
        return _is_null(other)

    __hash__ = Undefined.__hash__


def _is_null(value: object) -> bool:
    return value is None or isinstance(value, _NullColumn)


def _refuse_unprintable(value: object) -> object:
    """Neither the text "None" nor a method's address belongs in a prompt."""
    if value is None:
        raise ValueError(_PRINTS_NULL)
    if callable(value) and not isinstance(value, Undefined):
        raise ValueError(_PRINTS_METHOD)
    return value


_JINJA = ImmutableSandboxedEnvironment(undefined=StrictUndefined, finalize=_refuse_unprintable)
_JINJA.filters["fromjson"] = from_json
_JINJA.tests["none"] = _is_null
_compile = lru_cache(maxsize=16)(_JINJA.from_string)


def check_template(flag: str, source: str, *, needs_a_column: bool) -> None:
    """Raise InputError for a template that no row could make right."""
    try:
        _compile(source)
        variables = meta.find_undeclared_variables(_JINJA.parse(source))
    except TemplateSyntaxError as error:
        message = f"{flag} is not a valid Jinja template. On its line {error.lineno}: {error.message}"
        raise InputError(message, code="invalid_template") from None
    if needs_a_column and not variables:
        message = f"{flag} uses no column, so every row would get the same message. {_advice_for_constant(source)}"
        raise InputError(message, code="invalid_template")


def _advice_for_constant(source: str) -> str:
    other_syntax = re.search(r"[{$]\s*(\w+)", source)
    if other_syntax:
        return "Write a column in double braces: {{ " + other_syntax[1] + " }}."
    if source.startswith("@"):
        return f"In Python, @ does not name a file. Pass template=Path({source[1:]!r}).read_text()."
    return "Write a column as {{ COLUMN }}. To read the template from a file, write --template @FILE."


def render(flag: str, source: str, row: dict[str, Any]) -> str:
    """The whole row is also the variable `row`, for a column whose name has a space: row["first name"]."""
    variables: dict[str, Any] = {"row": row}
    for name, value in row.items():
        variables[name] = _NullColumn() if value is None else value
    try:
        return _compile(source).render(variables)
    except UndefinedError as error:
        raise RequestError(f"{flag} fails: {error}; the row's columns are {list_columns(row)}") from None
    except Exception as error:  # A template is a program, so it can raise anything.
        raise RequestError(f"{flag} fails: {error}") from None


def list_columns(row: dict[str, Any]) -> str:
    names = list(row)[:_MOST_COLUMNS_LISTED]
    return ", ".join(f"{name!r:.40}" for name in names) or "none"


def suggest_template(row: dict[str, Any]) -> str:
    """Return a template that prints the row's first text column that does not look like an id."""
    text_columns = [name for name, value in row.items() if isinstance(value, str) and not name.endswith("id")]
    name = text_columns[0] if text_columns else "COLUMN"
    if not name.isidentifier():
        name = f'row["{name:.40}"]'
    return "{{ " + name + " }}"
