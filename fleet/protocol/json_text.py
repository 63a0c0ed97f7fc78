"""Writes the JSON that is stored in Postgres, published on Redis and exported to files.

Two libraries share the work. pydantic's writer takes any value that a user can give, such as an integer of more than
64 bits. orjson does not, but it can embed text that is JSON already, as a `Fragment`.
"""

import orjson
import pydantic_core
from orjson import Fragment


def to_json(value: object) -> str:
    """Serialise any value, dataclasses included. The JSON escapes NUL, which Postgres refuses in text and in jsonb."""
    return pydantic_core.to_json(value).decode()


def to_fragment(value: object) -> Fragment | str:
    """Prepare any value to be a part of what `to_json_with_fragments` writes. It comes out as `to_json` writes it."""
    if type(value) is str:
        return value  # Both libraries write a string alike, and this is quicker.
    return Fragment(pydantic_core.to_json(value))


def to_json_with_fragments(value: object) -> str:
    """Serialise a value in which each `Fragment` is written exactly as it is.

    Outside the fragments, integers must fit in 64 bits, floats must be finite, and keys must be strings.
    So wrap any structure that a user gave with `to_fragment`.
    """
    return orjson.dumps(value).decode()


def json_line(value: object) -> str:
    """Serialise a value as one line, without a newline at its end."""
    return escape_line_separators(to_json(value))


def escape_line_separators(json_text: str) -> str:
    """Escape the Unicode characters that JSON allows in a string, but at which some readers break a line."""
    return json_text.replace("\u2028", r"\u2028").replace("\u2029", r"\u2029").replace("\x85", r"\u0085")
