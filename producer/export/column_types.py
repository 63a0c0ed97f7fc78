"""The types that `datasets.load_dataset("json")` infers from some rows, and whether later rows fit them.

This follows `datasets.packaged_modules.json`, and tests compare the two. Values are handled a column at a time, which
is several times as fast as a row at a time.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from types import NoneType
from typing import Any, Literal

import orjson

Kind = Literal["null", "boolean", "integer", "number", "timestamp", "text", "list", "object", "json"]
"""A `json` column takes any value. datasets chooses it if values differ in kind, or objects differ in their keys."""
FieldPath = tuple[str, ...]
"""The keys that lead from a row to a value, such as `("input", "tools")`."""

_KIND_OF_TYPE: dict[type, Kind] = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "text",
    list: "list",
    dict: "object",
}
_WIDER_KIND: dict[Kind, Kind] = {"integer": "number", "timestamp": "text"}
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d(:\d\d){0,2}(Z|[+-]\d\d(:?\d\d)?)?)?")


class ColumnType:
    """The type of the values at one place in the rows. With `is_row`, it is the type of the rows themselves."""

    def __init__(self, is_row: bool = False) -> None:
        self._is_row = is_row
        self._kind: Kind = "null"
        self._key_sets: set[frozenset[str]] = set()
        # An object's fields have their keys, and a list's items have the key None.
        self._parts: defaultdict[str | None, ColumnType] = defaultdict(ColumnType)

    def infer(self, values: list[Any]) -> None:
        """Widen the type, so that these values fit it too."""
        if self._kind == "json":
            return
        values, kinds = _classify(values)
        for kind in kinds:
            self._kind = _common_kind(self._kind, kind)
        if self._kind == "object" and not self._is_row:
            self._key_sets |= _key_sets(values)
            if len(self._key_sets) > 1 or frozenset() in self._key_sets:
                self._kind = "json"
        for key, column in self._split(values):
            self._parts[key].infer(column)

    def misfits(self, values: list[Any], path: FieldPath = ()) -> Iterator[FieldPath]:
        """Yield the path of each field in which some of these values do not fit the type."""
        if self._kind == "json":
            return
        values, kinds = _classify(values)
        if self._kind == "integer" and kinds <= {"integer", "number"} and all(value % 1 == 0 for value in values):
            return
        if any(_common_kind(self._kind, kind) != self._kind for kind in kinds):
            yield path
            return
        for key, column in self._split(values):
            part_path = path if key is None else (*path, key)
            if key in self._parts:
                yield from self._parts[key].misfits(column, part_path)
            else:
                yield part_path

    def _split(self, values: list[Any]) -> Iterator[tuple[str | None, list[Any]]]:
        """Yield a column for each key of objects, or one column with the items of lists."""
        if self._kind == "list":
            yield None, list(chain.from_iterable(values))
        elif self._kind == "object":
            for key in set().union(*_key_sets(values)):
                yield key, [value.get(key) for value in values]


def _classify(values: list[Any]) -> tuple[list[Any], set[Kind]]:
    """Return the values that are not null, with any JSON fragments parsed, and the kinds among them."""
    types = set(map(type, values))
    if orjson.Fragment in types:
        return _classify(_parse_fragments(values))
    if NoneType in types:
        types.remove(NoneType)
        values = [value for value in values if value is not None]
    if types == {str} and all(map(_TIMESTAMP.fullmatch, values)):
        return values, {"timestamp"}
    return values, {_KIND_OF_TYPE[value_type] for value_type in types}


def _parse_fragments(values: list[Any]) -> list[Any]:
    text = orjson.dumps(values)
    try:
        return list(orjson.loads(text))
    except orjson.JSONDecodeError:
        return list(json.loads(text))  # This is slower, but takes a number such as 1e999.


def _key_sets(objects: list[dict[str, Any]]) -> set[frozenset[str]]:
    key_orders = set(map(tuple, objects))  # A tuple is quicker to make than a set.
    return set(map(frozenset, key_orders))


def _common_kind(first: Kind, second: Kind) -> Kind:
    if first in ("null", second) or _WIDER_KIND.get(first) == second:
        return second
    if _WIDER_KIND.get(second) == first:
        return first
    return "json"
