"""Where rows come from: files, a glob, a URL, stdin or Python."""

import glob
import io
import os
import re
import shutil
import sys
import tempfile
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

import fsspec
from fsspec.utils import infer_compression

from fleet.errors import InputError
from fleet.settings import masked
from producer.intake.lines import JsonArray, Line, read_jsonl, read_objects, read_parquet

Rows = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

STDIN = "-"
_TO_JSONL = "Convert it to JSONL or Parquet, as with pandas.{}(FILE).to_json(OUT, orient='records', lines=True)."
_OTHER_FORMATS = {
    ".csv": ("CSV", _TO_JSONL.format("read_csv")),
    ".tsv": ("TSV", _TO_JSONL.format("read_table")),
    ".xls": ("Excel", _TO_JSONL.format("read_excel")),
    ".xlsx": ("Excel", _TO_JSONL.format("read_excel")),
    ".feather": ("Feather", _TO_JSONL.format("read_feather")),
    ".arrow": ("Arrow", "Convert it with datasets.Dataset.from_file(FILE).to_parquet(OUT)."),
    ".txt": ("plain text", "Make JSONL of it with jq -Rc '{prompt: .}' FILE."),
    ".yaml": ("YAML", "Convert it to JSONL."),
    ".yml": ("YAML", "Convert it to JSONL."),
    ".xml": ("XML", "Convert it to JSONL."),
    ".tar": ("a tar archive", "Unpack it, and name its files with a glob."),
}
_COMPRESSED = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"BZh", b"\xfd7zXZ", b"PK\x03\x04")


class RowSource:
    """Its lines are numbered through all its files. `name_lines` says where such a number is."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._location = os.fspath(rows) if isinstance(rows, str | os.PathLike) else None
        self._starts: list[int] = []
        self._parts: list[tuple[str, str]] = []  # each file's name, and its word for a place
        self._several = False

    @property
    def stem(self) -> str:
        name = "stdin" if self._location == STDIN else PurePosixPath(self._location or "").stem
        return re.sub(r"[^\w.]+", "-", name).strip("-")[:60] or "run"

    def local_files(self) -> list[Path]:
        """A name that exists is that file, even if it looks like a glob."""
        if self._location in (None, STDIN) or "://" in (location := str(self._location)):
            return []
        location = os.path.expanduser(location)  # noqa: PTH111  Path raises on an unknown user.
        found = [] if os.path.lexists(location) else sorted(glob.glob(location, recursive=True))  # noqa: PTH207
        return [Path(path) for path in found or [location]]

    def lines(self) -> Iterator[Line]:
        last = 0
        for name, unit, lines in self._read_parts():
            self._starts.append(start := last)
            self._parts.append((name, unit))
            for number, text in lines:
                yield (last := start + number), text

    def name_lines(self, *numbers: int) -> str:
        parts = [bisect_left(self._starts, number) - 1 for number in numbers]
        places = [
            (*self._parts[part], number - self._starts[part]) for part, number in zip(parts, numbers, strict=True)
        ]
        if self._several:
            return " and ".join(f"{unit} {place} of {name}" for name, unit, place in places)
        return f"{places[0][1]}{'s' * (len(places) > 1)} {' and '.join(str(place) for *_, place in places)}"

    def _read_parts(self) -> Iterator[tuple[str, str, Iterator[Line]]]:
        if not isinstance(self._rows, str | os.PathLike):
            if isinstance(self._rows, Mapping) or hasattr(self._rows, "columns"):
                raise InputError('Rows are an iterable of dicts. For a DataFrame, give frame.to_dict("records").')
            yield "the rows", "row", read_objects(self._rows, "the rows")
            return
        system, paths = self._find()
        self._several = len(paths) > 1
        for path in paths:
            name = "stdin" if path == STDIN else masked(path)
            with ExitStack() as stack:
                with _reading(name):
                    unit, lines = _read(_open(system, path, stack), name, stack)
                yield name, unit, _guarded(lines, name)

    def _find(self) -> tuple[Any, list[str]]:
        location = str(self._location)
        if location == STDIN or "://" not in location:
            return None, [str(path) for path in self.local_files()] or [STDIN]
        with _reading(masked(location)):
            system, path = fsspec.url_to_fs(location)
            is_glob = re.search(r"[*\[]" if location.startswith("http") else r"[*?\[]", path)
            paths = sorted(system.glob(path)) if is_glob else [path]
        if not paths:
            raise InputError(f"No file matches {masked(location)}.")
        return system, paths


def _open(system: Any, path: str, stack: ExitStack) -> IO[bytes]:
    if path == STDIN:
        return sys.stdin.buffer
    if system.isdir(path) and "http" not in system.protocol if system else Path(path).is_dir():
        raise InputError(f"{path} is a folder. Name its files with a glob in quotes, such as '{path}/*.parquet'.")
    file: IO[bytes] = stack.enter_context(system.open(path, "rb") if system else Path(path).open("rb"))  # noqa: SIM115
    if compression := infer_compression(path):
        file = stack.enter_context(fsspec.compression.compr[compression](file, mode="r"))
    return file


def _read(raw: Any, name: str, stack: ExitStack) -> tuple[str, Iterator[Line]]:
    """The format is told by the first bytes, since `.json` is as often JSONL as an array, and stdin has no name."""
    file = io.BufferedReader(raw, 1 << 16)
    stack.callback(file.detach)
    head = file.peek(64)
    if head.startswith(b"PAR1"):
        if infer_compression(name) or not file.seekable():  # Parquet is read from its end.
            shutil.copyfileobj(file, copy := stack.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
            return "row", read_parquet(copy, name)
        return "row", read_parquet(file, name)
    first = head.removeprefix(b"\xef\xbb\xbf").lstrip()[:1]
    if first not in (b"{", b"["):
        for suffix in PurePosixPath(name.lower()).suffixes[-2:]:
            if suffix in _OTHER_FORMATS:
                raise InputError("{} is {}, which cannot be read. {}".format(name, *_OTHER_FORMATS[suffix]))
        if head.startswith(_COMPRESSED):
            raise InputError(f"{name} is compressed. Unpack it, or end its name in .gz, .zst, .bz2, .xz or .zip.")
    text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")
    stack.callback(text.detach)
    return "line", iter(JsonArray(text, name)) if first == b"[" else read_jsonl(text, name)


def _guarded(lines: Iterator[Line], name: str) -> Iterator[Line]:
    with _reading(name):
        yield from lines


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each file system and each compression has errors of its own.
        said = (
            "No such file" if isinstance(error, FileNotFoundError) else getattr(error, "strerror", None) or str(error)
        )
        cause = (said.strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise InputError(f"Cannot read {name}: {cause}.") from error
