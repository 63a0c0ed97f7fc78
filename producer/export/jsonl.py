"""Writes rows as JSONL, which is one JSON object a line."""

from typing import IO

from orjson import Fragment

from fleet.protocol.json_text import escape_line_separators, to_json_with_fragments
from producer.export.load_check import LoadCheck
from producer.export.rows import Row


class JsonlWriter:
    """Writes rows to an open file. It changes the rows that it is given, since copying them would slow an export."""

    def __init__(self, file: IO[bytes], load_check: LoadCheck) -> None:
        self._file = file
        self._load_check = load_check

    def write(self, rows: list[Row]) -> None:
        text = "".join(map(_line, rows))
        lines = escape_line_separators(text).encode()
        self._file.write(lines)
        self._load_check.add(rows, lines)


def _line(row: Row) -> str:
    if "input" in row:
        # The input is JSON already. It becomes the last column, and is written exactly as it is.
        input_json = row.pop("input")
        row["input"] = Fragment(input_json)
    return to_json_with_fragments(row) + "\n"
