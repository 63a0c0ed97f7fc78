"""The output files of an export: it opens them, compresses them, splits them into shards, and puts them in place."""

import glob
import logging
import os
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO, TYPE_CHECKING, Protocol, Self

from producer.export.jsonl import JsonlWriter
from producer.export.load_check import LoadCheck
from producer.export.pending_files import PendingFiles
from producer.export.plan import COMPRESSIONS, STDOUT, ExportPlan
from producer.export.rows import Row

if TYPE_CHECKING:
    from producer.export.parquet import TableLayout

log = logging.getLogger(__name__)


class RowWriter(Protocol):
    """Writes rows to one open file, in one file format."""

    def write(self, rows: list[Row]) -> None: ...


class OutputFiles:
    """Writes rows to pending files, which `finish` names. So an export that fails leaves no partial file."""

    def __init__(self, plan: ExportPlan, table: "TableLayout | None") -> None:
        """The files are Parquet if there is a `table`, and otherwise JSONL."""
        self._plan = plan
        self._table = table
        self._target = Path(plan.target)
        self._compression = COMPRESSIONS.get(self._target.suffix.lower())
        self._pending_files = PendingFiles(plan.folder)
        self._current_file = ExitStack()  # Closing it completes the file that is being written.
        self._writer: RowWriter | None = None
        self.rows_written = 0
        self.load_check = LoadCheck()
        """It sees the rows of JSONL files. Parquet always loads."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._current_file.close()
        finally:
            self._pending_files.close()

    def write(self, rows: list[Row]) -> None:
        """Write rows, and start a new shard whenever one is full."""
        shard_rows = self._plan.shard_rows or sys.maxsize
        while rows:
            rows_in_shard = self.rows_written % shard_rows
            if self._writer is None or rows_in_shard == 0:
                self._writer = self._start_file()
            fitting = rows[: shard_rows - rows_in_shard]
            self._writer.write(fitting)
            self.rows_written += len(fitting)
            rows = rows[len(fitting) :]

    def finish(self) -> list[Path]:
        """Give the files their final names, and return those. An export without rows still makes one file."""
        if self._writer is None:
            self._start_file()
        self._current_file.close()
        if self._plan.is_stream:
            return []
        paths = self._shard_paths() if self._plan.shard_rows else [self._target]
        self._pending_files.publish(paths)
        return paths

    def _start_file(self) -> RowWriter:
        """Complete the current file, and open the next. pyarrow and fsspec are slow to import, so they wait."""
        self._current_file.close()
        if self._writer:
            self.load_check.end_file()
        file = self._open_stream() if self._plan.is_stream else self._open_pending_file()
        self._current_file.callback(file.flush)
        if self._table:
            from producer.export.parquet import ParquetWriter

            return self._current_file.enter_context(closing(ParquetWriter(file, self._table)))
        if self._compression:
            from fsspec.compression import compr as compressors

            file = self._current_file.enter_context(compressors[self._compression](file, mode="wb"))
        return JsonlWriter(file, self.load_check)

    def _open_stream(self) -> IO[bytes]:
        if self._plan.target == STDOUT:
            return sys.stdout.buffer
        return self._current_file.enter_context(self._target.open("ab"))

    def _open_pending_file(self) -> IO[bytes]:
        file = self._current_file.enter_context(self._pending_files.open_next())
        self._current_file.callback(os.fsync, file.fileno())
        return file

    def _shard_paths(self) -> list[Path]:
        """Return names such as `out-00000-of-00003.jsonl.gz`, and warn of other shards with the same stem."""
        suffix_count = 2 if self._compression else 1
        extension = "".join(self._target.suffixes[-suffix_count:])
        stem = self._target.name.removesuffix(extension)
        count = self._pending_files.count
        paths = [self._target.with_name(f"{stem}-{shard:05}-of-{count:05}{extension}") for shard in range(count)]
        existing = self._target.parent.glob(f"{glob.escape(stem)}-?????-of-?????{extension}")
        stale = set(existing) - set(paths)
        if stale:
            log.warning(
                "%s is a shard of an earlier export. Remove that export's shards, or a glob that matches both exports"
                " will read rows twice.",
                min(stale),
            )
        return paths
