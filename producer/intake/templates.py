"""Renders the Jinja templates of --template and --system, in a sandbox, with a row's columns as variables."""

import re
from functools import lru_cache
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, UndefinedError, meta, nodes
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


class PaddedObject(dict[str, Any]):
    """An object from a table, without the nulls that pad it. A template can still test one, as in `{% if a.b %}`."""

    __slots__ = ("_padded",)

    def __init__(self, padded: dict[str, Any]) -> None:
        super().__init__({key: value for key, value in padded.items() if value is not None})
        self._padded = padded

    def __missing__(self, key: str) -> _NullColumn:
        if key not in self._padded:
            raise KeyError(key)
        return _NullColumn()


def _is_null(value: object) -> bool:
    return value is None or isinstance(value, _NullColumn)


def _refuse_unprintable(value: object) -> object:
    """Neither the text "None" nor a method's address belongs in a prompt."""
    if value is None:
        raise ValueError(_PRINTS_NULL)
    if callable(value) and not isinstance(value, Undefined):
        raise ValueError(_PRINTS_METHOD)
    return value


def _from_json(value: Any) -> object:
    """A column of Parquet's JSON type has been parsed already."""
    return value if isinstance(value, dict | list) else from_json(value)


def _null_as_none(value: object) -> None:
    """Let the filter `tojson` write a null."""
    if not isinstance(value, _NullColumn):
        raise TypeError(f"a value of type {type(value).__name__} cannot be written as JSON")


_JINJA = ImmutableSandboxedEnvironment(undefined=StrictUndefined, finalize=_refuse_unprintable)
_JINJA.filters["fromjson"] = _from_json
_JINJA.policies["json.dumps_kwargs"] = {"sort_keys": True, "default": _null_as_none}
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


@lru_cache(maxsize=1024)
def uses_column(source: str | None, column: str) -> bool:
    """Whether the template may read the column, by its name or through `row`."""
    if not source:
        return False
    tree = _JINJA.parse(source)
    if column in meta.find_undeclared_variables(tree):
        return True
    uses_of_row = sum(name.name == "row" for name in tree.find_all(nodes.Name))
    keys = [_key_of_row(node) for node in tree.find_all((nodes.Getattr, nodes.Getitem, nodes.Call))]
    named_keys = [key for key in keys if key is not None]
    return column in named_keys or len(named_keys) < uses_of_row


def _key_of_row(node: nodes.Node) -> object:
    """Return the key in `row["key"]`, `row.get("key")` or `row.key`, and None for any other expression."""
    match node:
        case nodes.Getitem(node=nodes.Name(name="row"), arg=nodes.Const(value=key)):
            return key
        case nodes.Call(node=nodes.Getattr(node=nodes.Name(name="row"), attr="get"), args=[nodes.Const(value=key), *_]):
            return key
        case nodes.Getattr(node=nodes.Name(name="row"), attr=attribute) if not hasattr(dict, attribute):
            return attribute
    return None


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
