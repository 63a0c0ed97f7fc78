"""Reads a list or an object that was stored as JSON text, as tables do with values whose keys vary by row."""

from typing import Any

from pydantic_core import from_json


def decode_if_text(value: Any) -> Any:
    """Return what the text holds. Empty text means null. Any other value comes back, for its reader to judge."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        return from_json(value.encode(), allow_inf_nan=False)
    except ValueError:
        return value
