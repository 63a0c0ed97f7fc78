"""Parsing durations as users type them, such as 90s, 15m or 6h."""

import re

from fleet.errors import InputError

Duration = str | float | None
"""A number of seconds, a text such as "15m", or None for no limit."""

_SECONDS_PER_UNIT = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_LONGEST_S = 1000 * 365 * 86400
"""A longer duration means the same, and as a deadline it could pass the last date that Python can hold."""
_DURATION = re.compile(r"(?P<number>\d{1,7}(?:\.\d*)?|\.\d+) ?(?P<unit>ms|[smhd]|)")


def parse_duration(duration: Duration) -> float | None:
    """The duration in seconds. A number without a unit is seconds already."""
    if duration is None:
        return None
    text = str(duration)
    match = _DURATION.fullmatch(text.strip())
    if not match or float(match["number"]) == 0:
        message = f"{text!r} is not a valid duration. Give one above zero, such as 90, 90s, 15m or 6h."
        raise InputError(message, code="invalid_duration")
    return min(float(match["number"]) * _SECONDS_PER_UNIT[match["unit"]], _LONGEST_S)
