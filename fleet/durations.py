"""Durations as users type them."""

import re

from fleet.errors import InputError

_UNITS_S = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}

Duration = str | float | None


def parse_duration(duration: Duration) -> float | None:
    """A number is seconds."""
    if duration is None:
        return None
    text = str(duration)
    match = re.fullmatch(r"(\d{1,7}(?:\.\d*)?|\.\d+) ?(ms|[smhd]|)", text.strip())
    if not match or not float(match[1]):
        raise InputError(f"{text!r} is no duration. Give one above zero, such as 90, 90s, 15m or 6h.")
    return float(match[1]) * _UNITS_S[match[2]]
