"""Reads rows from JSONL, Parquet and Python objects, one at a time. Every reader gives each row as JSON text."""

import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from pydantic_core import PydanticSerializationError, from_json, to_json

from engine.errors import RequestError
from fleet.errors import InputError

MOST_ROW_CHARACTERS = 16 << 20
_PARQUET_BATCH_ROWS = 256

Line = tuple[int, str]
"""A row's place in its file, and its JSON. This is a plain tuple, because there may be millions."""


def read_jsonl(file: IO[str], name: str) -> Iterator[Line]:
    """Blank lines are skipped. A line ends at LF or CR, and never at a Unicode separator such as U+2028."""
    number = 0
    while line := file.readline(MOST_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MOST_ROW_CHARACTERS and not line.endswith("\n"):
            raise row_too_long(f"Line {number}", name)
        text = line.strip()
        if text:
            yield number, text


def read_parquet(file: IO[bytes], name: str) -> Iterator[Line]:
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    batches = table.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False)
    return read_objects((row for batch in batches for row in batch.to_pylist()), name)


def read_objects(rows: Iterable[object], name: str) -> Iterator[Line]:
    """A NaN becomes null, bytes become base64, a date becomes its ISO text, and a numpy array becomes a list."""
    for number, row in enumerate(rows, 1):
        try:
            text = to_json(row, bytes_mode="base64", inf_nan_mode="null", fallback=_array_as_list).decode()
        except (PydanticSerializationError, ValueError, AttributeError) as error:
            message = f"Nothing was enqueued. Row {number} of {name} cannot be written as JSON: {error}"
            raise InputError(message, code="invalid_rows") from None
        if len(text) > MOST_ROW_CHARACTERS:
            raise row_too_long(f"Row {number}", name)
        yield number, text


def _array_as_list(array: Any) -> object:
    return array.tolist()


def parse_line(text: str) -> Any:
    """Parse one row's JSON. If it is broken, the error names the likely cause."""
    try:
        return from_json(text.encode(), allow_inf_nan=False)
    except UnicodeEncodeError:
        raise RequestError("it is not UTF-8 text; save the file as UTF-8") from None
    except ValueError as error:
        cause = str(error).replace("at line 1 column", "at byte")
        raise RequestError(f"it is not valid JSON ({cause}); {_advice_for_broken_json(text, cause)}") from None


def _advice_for_broken_json(text: str, cause: str) -> str:
    if re.search(r"[:,\[] ?-?(NaN|Infinity)\b", text):
        return "JSON has no NaN or Infinity, so write null"
    if "surrogate" in cause or "hex escape" in cause:
        return "a lone surrogate is half a character, so remove it"
    if "\0" in text[:2]:
        return "if the file is UTF-16, save it as UTF-8"
    if text == "{":
        return "each line must be one whole JSON object, as `jq -c` writes it"
    return "each line must be one whole JSON object"


def row_too_long(row: str, name: str) -> InputError:
    message = f"{row} of {name} is longer than the limit of {MOST_ROW_CHARACTERS:,} characters."
    return InputError(message, code="row_too_long")
