"""The rows of a JSONL file."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from fleet.errors import InputError

MOST_LINE_CHARACTERS = 16 << 20


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    value: Any
    """The parsed JSON, or the line's text if there is a `problem`."""
    problem: str | None = None


def read_lines(path: Path) -> Iterator[Line]:
    """Blank lines are skipped. A line ends at LF or CR, never at a separator such as U+2028."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, text in enumerate(iter(lambda: file.readline(MOST_LINE_CHARACTERS + 1), ""), 1):
                if len(text.rstrip("\n")) > MOST_LINE_CHARACTERS:
                    raise InputError(f"Line {number} of {path} is longer than {MOST_LINE_CHARACTERS:,} characters.")
                if text := text.strip():
                    yield _parse(number, text)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _parse(number: int, text: str) -> Line:
    try:
        return Line(number, from_json(text.encode(), allow_inf_nan=False))
    except UnicodeEncodeError:
        text = text.encode(errors="replace").decode()
        return Line(number, text, "it is not UTF-8 text; save the file as UTF-8, with one JSON object on each line")
    except ValueError as error:
        cause = str(error).replace("at line 1 column", "at byte")
        return Line(number, text, f"it is not valid JSON ({cause}); each line must be one whole JSON object")
