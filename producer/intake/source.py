"""Finds and opens the input: a file, a glob, a URL, stdin, or rows from Python."""

import glob
import os
import re
import sys
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

import fsspec
from fsspec.utils import infer_compression

from fleet.errors import InputError
from fleet.settings import masked
from producer.intake.formats import InputFile, open_reader
from producer.intake.objects import read_objects
from producer.intake.readers import Line

Rows = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

STDIN = "-"
_MOST_STEM_CHARACTERS = 60


class RowSource:
    """The rows of one input. Lines are numbered straight through its files, and `name_lines` translates back."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self.location: str | None = None
        """The path, glob or URL as the user wrote it. It is None for rows from Python."""
        if isinstance(rows, str | os.PathLike):
            self.location = os.fspath(rows)
        self._files: list[InputFile] = []
        self._lines_before_file: list[int] = []
        self._has_several_files = False

    @property
    def stem(self) -> str:
        """The part of a run's default name that comes from the input."""
        if self.location == STDIN:
            return "stdin"
        name = PurePosixPath(self.location or "").stem
        return re.sub(r"[^\w.]+", "-", name).strip("-")[:_MOST_STEM_CHARACTERS] or "run"

    @property
    def is_iterator(self) -> bool:
        """Whether a row that is read here is lost to the caller, who may want those beyond the limit."""
        return isinstance(self._rows, Iterator)

    def local_files(self) -> list[Path]:
        """The input's files on this machine. A name that exists is that file, even if it looks like a glob."""
        if self.location is None or self.location == STDIN or "://" in self.location:
            return []
        location = os.path.expanduser(self.location)  # noqa: PTH111  Path raises for an unknown user.
        if os.path.lexists(location):
            return [Path(location)]
        matches = sorted(glob.glob(location, recursive=True))  # noqa: PTH207  Path.glob takes no absolute pattern.
        return [Path(path) for path in matches or [location]]

    def lines(self) -> Iterator[Line]:
        number = 0
        for file in self._open_files():
            lines_before = number
            self._files.append(file)
            self._lines_before_file.append(lines_before)
            for number_in_file, text in file.lines:
                number = lines_before + number_in_file
                yield number, text

    def name_lines(self, *numbers: int) -> str:
        """Name places for a message, such as "lines 1 and 3" or "row 2 of b.parquet"."""
        places = [self._locate(number) for number in numbers]
        if self._has_several_files:
            return " and ".join(f"{file.unit} {number} of {file.name}" for file, number in places)
        file, _ = places[0]
        unit = file.unit if len(places) == 1 else f"{file.unit}s"
        return f"{unit} " + " and ".join(str(number) for _, number in places)

    def _locate(self, number: int) -> tuple[InputFile, int]:
        index = bisect_left(self._lines_before_file, number) - 1
        return self._files[index], number - self._lines_before_file[index]

    def _open_files(self) -> Iterator[InputFile]:
        """Yield the files one after another. Each is closed when the next one is asked for."""
        if not isinstance(self._rows, str | os.PathLike):
            yield _python_rows(self._rows)
            return
        file_system, paths = self._find_paths(os.fspath(self._rows))
        self._has_several_files = len(paths) > 1
        for path in paths:
            name = "stdin" if path == STDIN else masked(path)
            with ExitStack() as stack:
                with _read_errors(name):
                    file = open_reader(_open_binary(file_system, path, stack), name, stack)
                yield file._replace(lines=_with_read_errors(file.lines, name))

    def _find_paths(self, location: str) -> tuple[Any, list[str]]:
        """Return the fsspec file system, which is None for this machine's, and the paths in it."""
        if location == STDIN:
            return None, [STDIN]
        if "://" not in location:
            return None, [str(path) for path in self.local_files()]
        wildcards = "*[" if location.startswith("http") else "*?["  # In a web address, ? begins the query.
        with _read_errors(masked(location)):
            file_system, path = fsspec.url_to_fs(location)
            paths = [path]
            if any(wildcard in path for wildcard in wildcards):
                paths = sorted(file_system.glob(path))
        if not paths:
            raise InputError(f"No file matches {masked(location)}.", code="unreadable_file")
        return file_system, paths


def _python_rows(rows: Iterable[object]) -> InputFile:
    if isinstance(rows, Mapping) or hasattr(rows, "columns"):
        message = 'The rows must be an iterable of dicts. For a DataFrame, pass frame.to_dict("records").'
        raise InputError(message, code="invalid_argument")
    return InputFile("the rows", "row", read_objects(rows, "the rows"))


def _open_binary(file_system: Any, path: str, stack: ExitStack) -> IO[bytes]:
    if path == STDIN:
        return sys.stdin.buffer
    if _is_folder(file_system, path):
        message = f"{path} is a folder. Name its files with a glob in quotes, such as '{path}/*.parquet'."
        raise InputError(message, code="unreadable_file")
    file: IO[bytes]
    if file_system is None:
        file = stack.enter_context(Path(path).open("rb"))  # noqa: SIM115
    else:
        file = stack.enter_context(file_system.open(path, "rb"))
    compression = infer_compression(path)
    if compression:
        file = stack.enter_context(fsspec.compression.compr[compression](file, mode="r"))
    return file


def _is_folder(file_system: Any, path: str) -> bool:
    if file_system is None:
        return Path(path).is_dir()
    # fsspec takes any web page that has links for a folder.
    return "http" not in file_system.protocol and bool(file_system.isdir(path))


def _with_read_errors(lines: Iterator[Line], name: str) -> Iterator[Line]:
    with _read_errors(name):
        yield from lines


@contextmanager
def _read_errors(name: str) -> Iterator[None]:
    """Turn any failure to read into an InputError. Each file system and each compression has its own exceptions."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"Cannot read {name}: No such file.", code="unreadable_file") from error
    except Exception as error:
        description = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        cause = description.splitlines()[0].rstrip(".")
        raise InputError(f"Cannot read {name}: {cause}.", code="unreadable_file") from error
