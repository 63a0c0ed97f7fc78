"""The rows of a JSONL file."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from engine.errors import RequestError
from fleet.errors import InputError

MOST_LINE_CHARACTERS = 16 << 20

Line = tuple[int, str]
"""A line's number and its text."""


def read_lines(path: Path) -> Iterator[Line]:
    """Blank lines are skipped. A line ends at LF or CR, never at a separator such as U+2028."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, text in enumerate(iter(lambda: file.readline(MOST_LINE_CHARACTERS + 1), ""), 1):
                if len(text) > MOST_LINE_CHARACTERS and not text.endswith("\n"):
                    raise InputError(f"Line {number} of {path} is longer than {MOST_LINE_CHARACTERS:,} characters.")
                if text := text.strip():
                    yield number, text
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def parse_line(text: str) -> Any:
    try:
        return from_json(text.encode(), allow_inf_nan=False)
    except UnicodeEncodeError:
        raise RequestError("it is not UTF-8 text; save the file as UTF-8, with one JSON object on each line") from None
    except ValueError as error:
        cause = str(error).replace("at line 1 column", "at byte")
        cure = "each line must be one whole JSON object"
        if text.startswith("["):
            cure += ", and `jq -c '.[]'` makes such lines of an array"
        elif re.search(r"[:,\[] ?-?(NaN|Infinity)\b", text):
            cure = "JSON has no NaN or Infinity, so write null"
        raise RequestError(f"it is not valid JSON ({cause}); {cure}") from None
