"""Rows as JSON text, from JSONL, a JSON array or Parquet. All are read a piece at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from pydantic_core import PydanticSerializationError, from_json, to_json

from engine.errors import RequestError
from fleet.errors import InputError

MOST_LINE_CHARACTERS = 16 << 20
_PIECE_CHARACTERS = 1 << 16
_LOOK_AHEAD = 16  # characters at the end of a piece, where a number, a word or an escape may be cut
_PARQUET_ROWS = 256
_SPACE = re.compile(r"[ \t\n]*")

Line = tuple[int, str]
"""Where a row stands in its file, and its text."""


def read_jsonl(file: IO[str], name: str) -> Iterator[Line]:
    """Blank lines are skipped. A line ends at LF or CR, never at a separator such as U+2028."""
    for number, text in enumerate(iter(lambda: file.readline(MOST_LINE_CHARACTERS + 1), ""), 1):
        if len(text) > MOST_LINE_CHARACTERS and not text.endswith("\n"):
            raise _too_long(f"Line {number}", name)
        if text := text.strip():
            yield number, text


class JsonArray:
    """Gives each item's own text and line, which no streaming parser does."""

    def __init__(self, file: IO[str], name: str) -> None:
        self._file, self._name = file, name
        self._text, self._place, self._line = "", 0, 1
        self._decode = json.JSONDecoder(parse_int=str).raw_decode

    def __iter__(self) -> Iterator[Line]:
        self._expect("[")
        if self._next_character() != "]":
            yield self._item()
            while self._next_character() == ",":
                self._expect(",")
                yield self._item()
        self._expect("]")
        if self._next_character():
            raise self._broken(self._line, "more follows the array; a row is an object, not a list")

    def _item(self) -> Line:
        self._next_character()
        while True:
            try:
                end = self._decode(self._text, self._place)[1]
                if end < len(self._text) - _LOOK_AHEAD or not self._read_more():
                    break
            except RecursionError:
                raise self._broken(self._line, "it is nested too deep") from None
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._place, error.pos)
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LOOK_AHEAD
                if not (may_be_cut and self._read_more()):
                    raise self._broken(line, error.msg.removesuffix(" at").lower()) from None
        line = self._line
        return line, self._advance(end).replace("\n", " ")

    def _expect(self, character: str) -> None:
        if self._next_character() != character:
            raise self._broken(self._line, f"expecting ',' or {character!r}")
        self._advance(self._place + 1)

    def _next_character(self) -> str:
        while True:
            self._advance(_SPACE.match(self._text, self._place).end())  # type: ignore[union-attr]
            if self._place < len(self._text) or not self._read_more():
                return self._text[self._place : self._place + 1]

    def _advance(self, end: int) -> str:
        passed, self._place = self._text[self._place : end], end
        self._line += passed.count("\n")
        return passed

    def _read_more(self) -> bool:
        rest = self._text[self._place :]
        if len(rest) > MOST_LINE_CHARACTERS:
            raise _too_long(f"The row at line {self._line}", self._name)
        if more := self._file.read(max(_PIECE_CHARACTERS, len(rest))):
            self._text, self._place = rest + more, 0
        return bool(more)

    def _broken(self, line: int, cause: str) -> InputError:
        return InputError(f"Nothing was enqueued. The JSON array in {self._name} is broken at line {line}: {cause}.")


def read_parquet(file: IO[bytes], name: str) -> Iterator[Line]:
    from pyarrow.parquet import ParquetFile

    batches = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(_PARQUET_ROWS, use_threads=False)
    return read_objects((row for batch in batches for row in batch.to_pylist()), name)


def read_objects(rows: Iterable[object], name: str) -> Iterator[Line]:
    """A NaN becomes null, bytes become base64, and a date its ISO text."""
    for number, row in enumerate(rows, 1):
        try:
            text = to_json(
                row, bytes_mode="base64", inf_nan_mode="null", fallback=lambda array: array.tolist()
            ).decode()
        except (PydanticSerializationError, ValueError, AttributeError) as error:
            raise InputError(
                f"Nothing was enqueued. Row {number} of {name} cannot be written as JSON: {error}"
            ) from None
        if len(text) > MOST_LINE_CHARACTERS:
            raise _too_long(f"Row {number}", name)
        yield number, text


def parse_line(text: str) -> Any:
    try:
        return from_json(text.encode(), allow_inf_nan=False)
    except UnicodeEncodeError:
        raise RequestError("it is not UTF-8 text; save the file as UTF-8") from None
    except ValueError as error:
        cause = str(error).replace("at line 1 column", "at byte")
        cure = "each line must be one whole JSON object"
        if re.search(r"[:,\[] ?-?(NaN|Infinity)\b", text):
            cure = "JSON has no NaN or Infinity, so write null"
        elif "surrogate" in cause or "hex escape" in cause:
            cure = "a lone surrogate is half a character, so remove it"
        elif "\0" in text[:2]:
            cure = "if the file is UTF-16, save it as UTF-8"
        elif text == "{":
            cure += ", as `jq -c` writes it"
        raise RequestError(f"it is not valid JSON ({cause}); {cure}") from None


def _too_long(row: str, name: str) -> InputError:
    return InputError(f"{row} of {name} is longer than {MOST_LINE_CHARACTERS:,} characters.")
