"""Renders the Jinja templates of flags such as --template, in a sandbox, with a row's columns as variables."""

import re
from functools import lru_cache
from itertools import islice
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, UndefinedError, meta, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic_core import from_json

from engine.errors import RequestError
from engine.json_values import without_nulls
from engine.limits import LimitError, OverLimitError, TimeLimit
from engine.text.limited_jinja import LimitedJinja
from fleet.errors import InputError
from producer.intake.jobs.text_cutter import TextCutter

_PRINTS_NULL = "it would print a null; test for one with {% if COLUMN %}, or write {{ COLUMN or '' }}"
_PRINTS_METHOD = "it would print a method; write a key such as items or values as COLUMN['items']"
_MOST_COLUMNS_LISTED = 20
_MOST_SOURCE_CHARACTERS = 4_000_000
_MOST_SOURCE_TOKENS = 20_000
_MOST_CACHED_TEMPLATES = 2048  # Each message of --messages and each --turn is one.
_CUTTER = "the text cutter"  # No template can name this variable.
_TIME_LIMIT = TimeLimit(seconds=1)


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
        super().__init__(without_nulls(padded))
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


def from_json_filter(value: Any) -> object:
    """The filter `fromjson`. A column of Parquet's JSON type has been parsed already."""
    return value if isinstance(value, dict | list) else from_json(value)


@pass_context
def _truncate_tokens(context: Context, value: object, tokens: object) -> str:
    if type(tokens) is not int or tokens < 0:
        raise ValueError(f"truncate_tokens takes a whole number of tokens, but it got {tokens!r:.60}")
    cutter = context.get(_CUTTER)
    if not isinstance(cutter, TextCutter):
        raise ValueError("truncate_tokens must be written out, as in {{ text | truncate_tokens(2000) }}")
    return cutter.truncate(str(_refuse_unprintable(value)), tokens)


def _null_as_none(value: object) -> None:
    """Let the filter `tojson` write a null."""
    if not isinstance(value, _NullColumn):
        raise TypeError(f"a value of type {type(value).__name__} cannot be written as JSON")


_JINJA = ImmutableSandboxedEnvironment(undefined=StrictUndefined, finalize=_refuse_unprintable)
_JINJA.filters["fromjson"] = from_json_filter
_JINJA.filters["truncate_tokens"] = _truncate_tokens
_JINJA.policies["json.dumps_kwargs"] = {"sort_keys": True, "default": _null_as_none}
_JINJA.tests["none"] = _is_null
_LIMITED_JINJA = LimitedJinja(_JINJA)
_compile = lru_cache(maxsize=_MOST_CACHED_TEMPLATES)(_LIMITED_JINJA.compile)


def check_template(flag: str, source: str, *, needs_a_column: bool) -> None:
    """Raise InputError for a template that no row could make right."""
    try:
        _check_source_size(flag, source)
        _compile(source)
        variables = _variables_of(source)
    except TemplateSyntaxError as error:
        message = f"{flag} is not a valid Jinja template. On its line {error.lineno}: {error.message}"
        raise InputError(message, code="invalid_template") from None
    except (RecursionError, SyntaxError, MemoryError):  # Jinja compiles to Python, whose parser has limits.
        message = f"{flag} has blocks or expressions that are nested too deep. Simplify it."
        raise InputError(message, code="invalid_template") from None
    except ValueError as error:
        raise InputError(f"{flag} is not a valid Jinja template: {error}", code="invalid_template") from None
    if needs_a_column and not variables:
        message = f"{flag} uses no column, so every row would get the same message. {_advice_for_constant(source)}"
        raise InputError(message, code="invalid_template")


def _check_source_size(flag: str, source: str) -> None:
    """Compiling takes time for each name, operator and constant, and much less for plain text."""
    if len(source) > _MOST_SOURCE_CHARACTERS:
        message = f"{flag} is longer than the limit of {_MOST_SOURCE_CHARACTERS:,} characters. Shorten it."
        raise InputError(message, code="invalid_template")
    tokens = (kind for _, kind, _ in _JINJA.lex(source) if kind != "whitespace")
    if any(islice(tokens, _MOST_SOURCE_TOKENS, None)):
        message = f"{flag} has more than the limit of {_MOST_SOURCE_TOKENS:,} names, values and symbols. Shorten it."
        raise InputError(message, code="invalid_template")


@lru_cache(maxsize=_MOST_CACHED_TEMPLATES)
def _variables_of(source: str) -> set[str]:
    return meta.find_undeclared_variables(_LIMITED_JINJA.parse(source))


@lru_cache(maxsize=_MOST_CACHED_TEMPLATES)
def _keys_of_row(source: str) -> list[object] | None:
    """The keys that the template reads from `row`, or None if it may read any."""
    tree = _LIMITED_JINJA.parse(source)
    uses_of_row = sum(name.name == "row" for name in tree.find_all(nodes.Name))
    keys = [_key_of_row(node) for node in tree.find_all((nodes.Getattr, nodes.Getitem, nodes.Call))]
    named_keys = [key for key in keys if key is not None]
    return None if len(named_keys) < uses_of_row else named_keys


@lru_cache(maxsize=1024)
def uses_column(source: str | None, column: str) -> bool:
    """Whether the template may read the column, by its name or through `row`."""
    if not source:
        return False
    keys = _keys_of_row(source)
    return keys is None or column in keys or column in _variables_of(source)


def uses_variable(source: str, name: str) -> bool:
    return name in _variables_of(source)


def uses_any_column(source: str) -> bool:
    return bool(_variables_of(source))


def uses_tokenizer(source: str) -> bool:
    """Whether the template has the filter `truncate_tokens`, or gives its name to a filter such as `map`."""
    if "truncate_tokens" not in source:
        return False
    tree = _LIMITED_JINJA.parse(source)
    filters = [node.name for node in tree.find_all(nodes.Filter)]
    constants = [node.value for node in tree.find_all(nodes.Const)]
    return "truncate_tokens" in filters + constants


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


def render(flag: str, source: str, row: dict[str, Any], cutter: TextCutter | None = None) -> str:
    """The whole row is also the variable `row`, for a column whose name has a space: row["first name"]."""
    variables: dict[str, Any] = {"row": row}
    for name, value in row.items():
        variables[name] = _NullColumn() if value is None else value
    variables[_CUTTER] = cutter
    try:
        template = _compile(source)
        with _TIME_LIMIT:
            return template.render(variables)
    except OverLimitError as error:
        raise LimitError(f"{flag} fails: {error}; simplify it, or shorten the row") from None
    except UndefinedError as error:
        raise RequestError(f"{flag} fails: {error}; the row's columns are {list_columns(row)}") from None
    except Exception as error:  # A template is a program, so it can raise anything.
        raise RequestError(f"{flag} fails: {error}") from None


def list_columns(row: dict[str, Any]) -> str:
    names = list(row)[:_MOST_COLUMNS_LISTED]
    return ", ".join(f"{name!r:.40}" for name in names) or "none"


def suggest_template(row: dict[str, Any]) -> str:
    """Return a template that prints the row's first text column that does not look like an id or a path."""
    text_columns = [name for name, value in row.items() if isinstance(value, str) and not name.endswith(("id", "path"))]
    name = text_columns[0] if text_columns else "COLUMN"
    if not name.isidentifier():
        name = f'row["{name:.40}"]'
    return "{{ " + name + " }}"
