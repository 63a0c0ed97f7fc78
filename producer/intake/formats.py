"""Tells a file's format from its first bytes, and picks the reader for it.

The name cannot tell it: a `.json` file is JSONL as often as it is an array, and stdin has no name.
"""

import io
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple

from fsspec.utils import infer_compression

from fleet.errors import InputError
from producer.intake.json_array import JsonArrayReader
from producer.intake.readers import Line, read_jsonl
from producer.temporary_file import temporary_file

_PARQUET_MAGIC = b"PAR1"
_COMPRESSION_MAGICS = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"BZh", b"\xfd7zXZ", b"PK\x03\x04")
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_USE_PANDAS = "Convert it to JSONL or Parquet, as with pandas.{}(FILE).to_json(OUT, orient='records', lines=True)."
_UNSUPPORTED_FORMATS = {
    ".csv": ("CSV", _USE_PANDAS.format("read_csv")),
    ".tsv": ("TSV", _USE_PANDAS.format("read_table")),
    ".xls": ("Excel", _USE_PANDAS.format("read_excel")),
    ".xlsx": ("Excel", _USE_PANDAS.format("read_excel")),
    ".feather": ("Feather", _USE_PANDAS.format("read_feather")),
    ".arrow": ("Arrow", "Convert it with datasets.Dataset.from_file(FILE).to_parquet(OUT)."),
    ".txt": ("plain text", "Make JSONL of it with jq -Rc '{prompt: .}' FILE."),
    ".yaml": ("YAML", "Convert it to JSONL."),
    ".yml": ("YAML", "Convert it to JSONL."),
    ".xml": ("XML", "Convert it to JSONL."),
    ".tar": ("a tar archive", "Unpack it, and name its files with a glob."),
}


class InputFile(NamedTuple):
    """One file of the input, ready to be read."""

    name: str
    unit: Literal["line", "row"]
    """The word for a place in this file, in messages."""
    lines: Iterator[Line]


def open_reader(raw: Any, name: str, stack: ExitStack) -> InputFile:
    """`raw` is an open binary file, decompressed already. `stack` releases what the reader needs."""
    file = io.BufferedReader(raw, 1 << 16)
    stack.callback(file.detach)
    head = file.peek(64)
    if head.startswith(_PARQUET_MAGIC):
        from producer.intake.parquet import read_parquet  # pyarrow is slow to import.

        if file.seekable() and not infer_compression(name):
            return InputFile(name, "row", read_parquet(file, name))
        copy = stack.enter_context(temporary_file())  # Parquet is read from its end.
        shutil.copyfileobj(file, copy)
        return InputFile(name, "row", read_parquet(copy, name))

    first_character = head.removeprefix(_BYTE_ORDER_MARK).lstrip()[:1]
    if first_character not in (b"{", b"["):
        _refuse_other_formats(name, head)
    text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")
    stack.callback(text.detach)
    if first_character == b"[":
        return InputFile(name, "line", iter(JsonArrayReader(text, name)))
    return InputFile(name, "line", read_jsonl(text, name))


def _refuse_other_formats(name: str, head: bytes) -> None:
    for suffix in PurePosixPath(name.lower()).suffixes[-2:]:
        if suffix in _UNSUPPORTED_FORMATS:
            format_name, advice = _UNSUPPORTED_FORMATS[suffix]
            message = f"{name} is {format_name}, which Tokenmill cannot read. {advice}"
            raise InputError(message, code="unsupported_format")
    if head.startswith(_COMPRESSION_MAGICS):
        message = f"{name} is compressed. Unpack it, or end its name in .gz, .zst, .bz2, .xz or .zip."
        raise InputError(message, code="unsupported_format")
