"""Messages made of a row's columns."""

import re
from functools import lru_cache
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, UndefinedError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic_core import from_json

from engine.errors import RequestError
from fleet.errors import InputError

_NULL = "it would print a null; test for it with {% if COLUMN %}, or write {{ COLUMN or '' }}"


class _Null(Undefined):
    """A null column. A filter would turn None into the text "None"."""

    def __str__(self) -> str:
        raise ValueError(_NULL)

    def __eq__(self, other: object) -> bool:
        return other is None or isinstance(other, _Null)

    __hash__ = Undefined.__hash__


def _printable(value: object) -> object:
    """Neither "None" nor a method's address belongs in a prompt."""
    if value is None:
        raise ValueError(_NULL)
    if callable(value) and not isinstance(value, Undefined):
        raise ValueError("it would print a method; write a key such as items or values as COLUMN['items']")
    return value


_JINJA = ImmutableSandboxedEnvironment(undefined=StrictUndefined, finalize=_printable)
_JINJA.filters["fromjson"] = from_json
_JINJA.tests["none"] = lambda value: value is None or isinstance(value, _Null)
_compile = lru_cache(maxsize=16)(_JINJA.from_string)


def check_template(flag: str, source: str, *, needs_a_column: bool) -> None:
    try:
        _compile(source)
        names = meta.find_undeclared_variables(_JINJA.parse(source))
    except TemplateSyntaxError as error:
        raise InputError(f"{flag} is no valid Jinja template: line {error.lineno}: {error.message}") from None
    if needs_a_column and not names:
        if slip := re.search(r"[{$]\s*(\w+)", source):
            cure = f"Write a column in double braces: {{{{ {slip[1]} }}}}."
        else:
            cure = "Write a column as {{ COLUMN }}, or name a file as @FILE."
        raise InputError(f"{flag} uses no column, so every row would get the same message. {cure}")


def render(flag: str, source: str, row: dict[str, Any]) -> str:
    """`row` is also a name, for a column such as row["first name"]."""
    try:
        return _compile(source).render({"row": row} | {k: _Null() if v is None else v for k, v in row.items()})
    except UndefinedError as error:
        raise RequestError(f"{flag} fails: {error}; the row's columns are {list_columns(row)}") from None
    except Exception as error:  # A template is a program, and can raise anything.
        raise RequestError(f"{flag} fails: {error}") from None


def list_columns(row: dict[str, Any]) -> str:
    return ", ".join(f"{name!r:.40}" for name in list(row)[:20]) or "none"


def suggest_template(row: dict[str, Any]) -> str:
    name = next((name for name, value in row.items() if isinstance(value, str) and not name.endswith("id")), "COLUMN")
    return "{{ " + (name if name.isidentifier() else f'row["{name:.40}"]') + " }}"
