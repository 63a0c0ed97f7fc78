"""JSON as it is stored, published and exported."""

import json
from typing import Any

to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode
"""JSON escapes NUL, which Postgres refuses in text and in jsonb, and keeps the order of keys."""


def json_line(value: object) -> str:
    """JSON that is one line even for readers that also break at Unicode's separators."""
    return to_json(value).replace("\u2028", r"\u2028").replace("\u2029", r"\u2029").replace("\x85", r"\u0085")


def fields_of(value: Any) -> dict[str, Any]:
    """A flat dataclass with slots as a dict, several times as fast as `dataclasses.asdict`."""
    return {name: getattr(value, name) for name in value.__slots__}
