"""An export's files. They are written aside and renamed at the end, so a failure leaves no part of one."""

import glob
import logging
import os
import secrets
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO, Protocol, Self

from fleet.protocol.json_text import one_line, to_json
from producer.export.plan import COMPRESSIONS, STDOUT, ExportPlan
from producer.export.shapes import Row

log = logging.getLogger(__name__)


class _Writer(Protocol):
    def write(self, rows: list[Row]) -> None: ...


class _JsonLines:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, rows: list[Row]) -> None:
        self._file.write(one_line("".join(map(self._line, rows))).encode())

    @staticmethod
    def _line(row: Row) -> str:
        written = row.pop("input", None)
        return f"{to_json(row)}\n" if written is None else f'{to_json(row)[:-1]},"input":{written}}}\n'


class Files:
    def __init__(self, plan: ExportPlan) -> None:
        self._plan, self._path = plan, Path(plan.target)
        self._drafts: list[Path] = []
        self._open = ExitStack()
        self.rows = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._open.close()
        finally:
            for draft in self._drafts:
                draft.unlink(missing_ok=True)

    def write(self, rows: list[Row]) -> None:
        size = self._plan.shard_rows or sys.maxsize
        while rows:
            if self.rows % size == 0:
                self._writer = self._begin()
            part, rows = rows[: size - self.rows % size], rows[size - self.rows % size :]
            self._writer.write(part)
            self.rows += len(part)

    def finish(self) -> list[Path]:
        if not self.rows:
            self._begin()
        self._open.close()
        paths = self._shard_paths() if self._plan.shard_rows else [self._path][: len(self._drafts)]
        for draft, path in zip(self._drafts, paths, strict=True):
            draft.replace(path.resolve())
        return paths

    def _begin(self) -> _Writer:
        self._open.close()
        file: IO[bytes] = sys.stdout.buffer
        if not self._plan.is_stream:
            folder = self._path.parent if self._plan.shard_rows else self._path.resolve().parent
            self._drafts.append(folder / f".tokenmill-{secrets.token_hex(6)}.part")
            file = self._open.enter_context(self._drafts[-1].open("wb"))
            self._open.callback(os.fsync, file.fileno())
        elif self._plan.target != STDOUT:
            file = self._open.enter_context(self._path.open("ab"))
        self._open.callback(file.flush)
        if self._plan.format == "parquet":
            from producer.export.parquet import ParquetRows

            return self._open.enter_context(closing(ParquetRows(file, self._plan.per_choice)))
        if compression := COMPRESSIONS.get(self._path.suffix.lower()):
            from fsspec.compression import compr

            file = self._open.enter_context(compr[compression](file, mode="wb"))
        return _JsonLines(file)

    def _shard_paths(self) -> list[Path]:
        ending = "".join(self._path.suffixes[-2 if self._path.suffix.lower() in COMPRESSIONS else -1 :])
        stem, count = self._path.name.removesuffix(ending), len(self._drafts)
        paths = [self._path.with_name(f"{stem}-{shard:05}-of-{count:05}{ending}") for shard in range(count)]
        if stale := sorted(set(self._path.parent.glob(f"{glob.escape(stem)}-?????-of-?????{ending}")) - set(paths)):
            log.warning(f"{stale[0]} is a shard of an earlier export. Remove those, or a glob would repeat rows.")
        return paths
