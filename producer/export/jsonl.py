"""Writes rows as JSONL, which is one JSON object a line."""

from typing import IO

from fleet.protocol.json_text import escape_line_separators, to_json_with_fragments
from producer.export.load_check import LoadCheck
from producer.export.rows import Row


class JsonlWriter:
    """Writes rows to an open file."""

    def __init__(self, file: IO[bytes], load_check: LoadCheck) -> None:
        self._file = file
        self._load_check = load_check

    def write(self, rows: list[Row]) -> None:
        text = "\n".join(map(to_json_with_fragments, rows)) + "\n"
        lines = escape_line_separators(text).encode()
        self._file.write(lines)
        self._load_check.add(rows, lines)
