"""Foresees how many characters an operation of a Jinja template would make, for those that can make very many.

Each estimate takes the arguments of its operation. Any other operation makes at most a few times what it is given.
"""

import re
from collections.abc import Callable, Mapping, MappingView, Sized
from string import Formatter
from typing import Any

from engine.limits import OverLimitError, check_time

MAX_CHARACTERS = 20_000_000
_MAX_INTEGER_BITS = 100_000
_CHARACTERS_PER_ITEM = 4  # An item of a list takes as much memory as a few characters, and is printed with a few.
_CHARACTERS_PER_OBJECT = 16  # A character that becomes a string of its own takes this much more memory.
_CHARACTERS_PER_WORD = 10
_BITS_PER_DIGIT = 3
_PERCENT_FIELD = re.compile(r"%(?:\([^)]{0,200}\))?([-+ #\d.*]*)")
_NUMBER = re.compile(r"\d+")
_TEXTS = (str, bytes)
_LISTS = (list, tuple)
_SEQUENCES = (*_LISTS, MappingView)

Estimate = Callable[..., int]


def check_size(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise OverLimitError(f"it makes more than the limit of {MAX_CHARACTERS:,} characters")


def check_bits(bits: int) -> None:
    if bits > _MAX_INTEGER_BITS:
        raise OverLimitError(f"it makes a number of more than the limit of {_MAX_INTEGER_BITS:,} bits")


def printed_size(value: object, indent: int = 0) -> int:
    """About how long a value is as text. A list can hold one long text many times, and still take little memory."""
    if isinstance(value, _TEXTS):
        return len(value)
    if isinstance(value, int):
        return value.bit_length() // _BITS_PER_DIGIT
    size = 0
    pending = [((value,), 0)]
    while pending and size <= MAX_CHARACTERS:
        check_time()
        items: Any
        items, depth = pending.pop()
        size += len(items) * (_CHARACTERS_PER_ITEM + depth * indent)
        if size > MAX_CHARACTERS:
            break
        for item in items:
            kind = type(item)
            if kind is str or kind is bytes:
                size += len(item)
            elif kind is int:
                size += item.bit_length() // _BITS_PER_DIGIT
            elif isinstance(item, dict):
                pending += ((item.keys(), depth + 1), (item.values(), depth + 1))  # type: ignore[arg-type]
            elif isinstance(item, _SEQUENCES):
                pending.append((item, depth + 1))  # type: ignore[arg-type]
    return size


def own_size(value: object) -> int:
    """The size of a text, or of a list without what it holds."""
    if isinstance(value, _TEXTS):
        return len(value)
    return len(value) * _CHARACTERS_PER_ITEM if isinstance(value, _LISTS) else 0


def _product(left: Any, right: Any) -> int:
    if isinstance(right, int):
        return own_size(left) * right
    return own_size(right) * left if isinstance(left, int) else 0


def _power(base: Any, exponent: Any) -> int:
    if isinstance(base, int) and isinstance(exponent, int):
        check_bits(max(base.bit_length() - 1, 0) * exponent)
    return 0


def _formatted(text: Sized, specifications: list[str], values: list[object]) -> int:
    """At worst, every field has the longest of the values."""
    widths = [int(number[:20]) for spec in specifications for number in _NUMBER.findall(spec)]
    if any("*" in spec or "{" in spec for spec in specifications):  # A value gives the width.
        numbers = [str(value).lstrip("-")[:20] for value in values if isinstance(value, int | str)]
        widths += [int(number) * len(specifications) for number in numbers if number.isdecimal()]
    longest = max(map(printed_size, values), default=0)
    return len(text) + sum(widths) + len(specifications) * longest


def _percent(text: Any, values: Any) -> int:
    if not isinstance(text, str | bytes):
        return 0
    specifications = _PERCENT_FIELD.findall(str(text))
    return _formatted(text, specifications, list(values) if isinstance(values, tuple) else [values])


def _format_filter(text: Any, /, *values: object, **named: object) -> int:
    return _percent(str(text), named or values)


def _format_method(text: str, /, *values: object, **named: object) -> int:
    specifications = [spec or "" for _, name, spec, _ in Formatter().parse(text) if name is not None]
    return _formatted(text, specifications, [*values, *named.values()])


def _format_map(text: str, values: Mapping[str, object]) -> int:
    return _format_method(text, *values.values())


def _padded(_value: object, width: int = 80, *_: object) -> int:
    return width


def _replaced(text: Any, old: Any, new: Any, count: int | None = None) -> int:
    if not isinstance(text, bytes):
        text, old, new = str(text), str(old), str(new)
    places: int = text.count(old)
    if count is not None and count >= 0:
        places = min(places, count)
    return len(text) + places * (len(new) - len(old))


def _joined(items: Any, d: object = "", attribute: object = None) -> int:
    return len(items) * max(printed_size(d), _CHARACTERS_PER_OBJECT if isinstance(items, str) else 0)


def _join_method(separator: str, items: Any) -> int:
    return printed_size(items) + _joined(items, separator)


def _width_of(indent: object) -> int:
    return indent if isinstance(indent, int) else own_size(indent)


def _indented(text: object, width: object = 4, *_: object, **__: object) -> int:
    return (len(str(text).splitlines()) + 1) * _width_of(width)


def _json(value: object, *settings: object, **named_settings: object) -> int:
    """Jinja and transformers have the indent in different places, so this takes the widest setting for it."""
    widest = max(map(_width_of, (0, *settings, *named_settings.values())))
    return printed_size(value, widest)


def _wrapped(text: str, width: int = 79, break_long_words: bool = True, wrapstring: str = "\n", **_: object) -> int:
    return (2 * len(text) // max(width, 1) + text.count("\n")) * len(wrapstring or "")


def _in_groups(items: object, count: int = 0, fill_with: object = None, *, linecount: int = 0, slices: int = 0) -> int:
    return max(count, linecount, slices) * _CHARACTERS_PER_OBJECT + _listed(items)


def _listed(items: object, *_: object, **__: object) -> int:
    return len(items) * _CHARACTERS_PER_OBJECT if isinstance(items, str) else 0


def _summed(items: Any, attribute: object = None, start: object = 0) -> int:
    """A sum of lists copies them all once for each list, though a copy costs far less than a character does."""
    return len(items) * printed_size(items) // 100 if isinstance(start, list | tuple) else 0


def _rounded(_value: object, precision: int = 0, *_: object, **__: object) -> int:
    return _power(10, abs(precision))


def _with_tabs_expanded(text: Any, tabsize: int = 8) -> int:
    tabs: int = text.count("\t" if isinstance(text, str) else b"\t")
    return tabs * tabsize


def _translated(text: str, table: Any) -> int:
    replacements = table.values() if isinstance(table, dict) else table
    return len(text) * max(map(own_size, replacements), default=0)


def lorem_ipsum(n: int = 5, html: bool = True, min: int = 20, max: int = 100) -> int:
    return n * max * _CHARACTERS_PER_WORD


OF_OPERATORS: dict[str, Estimate] = {"*": _product, "**": _power, "%": _percent}
OF_FILTERS: dict[str, Estimate] = {
    "batch": _in_groups,
    "center": _padded,
    "format": _format_filter,
    "groupby": _listed,
    "indent": _indented,
    "join": _joined,
    "list": _listed,
    "replace": _replaced,
    "round": _rounded,
    "slice": _in_groups,
    "sort": _listed,
    "sum": _summed,
    "tojson": _json,
    "wordwrap": _wrapped,
}
OF_METHODS: dict[str, Estimate] = {
    "center": _padded,
    "expandtabs": _with_tabs_expanded,
    "format": _format_method,
    "format_map": _format_map,
    "join": _join_method,
    "ljust": _padded,
    "replace": _replaced,
    "rjust": _padded,
    "to_bytes": lambda _number, length=1, *_, **__: length,
    "translate": _translated,
    "zfill": _padded,
}
"""For the methods of texts and of numbers."""
