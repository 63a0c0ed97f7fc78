"""Writing a run to a file."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from pydantic_core import from_json

from fleet.errors import InputError
from fleet.json_text import one_line, to_json
from fleet.outcomes import ON_REQUEST, Record
from fleet.store.database import Database
from fleet.store.records import read_pages
from fleet.store.runs import Run
from producer.bars import bar

STDOUT = "-"
_OTHER_FORMATS = {".arrow", ".bz2", ".csv", ".gz", ".parquet", ".tsv", ".xlsx", ".xz", ".zip", ".zst"}


def check_target(target: str, source: Path | None = None) -> None:
    """Refuse a place that cannot take the export, before any work is spent on it."""
    path = Path(target)
    if target == STDOUT or _is_stream(path):
        return
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"The export is JSONL, not {path.suffix}. Give it a name that ends in .jsonl.")
    if source and path.resolve() == source.resolve():
        raise InputError(f"The export would replace its own input, {source}. Name another file.")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file, such as {path / 'out.jsonl'}.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: {path.parent} is no folder that you can write to.")


def export_jsonl(db: Database, run: Run, target: str) -> None:
    try:
        with _opened(target) as file, bar(run.total) as show:
            for page in read_pages(db, run):
                file.write(one_line("".join([_line(record, run.model) for record in page])).encode())
                show(page[-1].number, f"exporting row {page[-1].number:,} of {run.total:,}")
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}. The results stay in the run {run.name}.") from error


def _line(record: Record, model: str) -> str:
    """The id and the input are JSON already."""
    outcome = from_json(record.outcome_json)
    first = outcome["choices"][0] if outcome["choices"] else {}
    middle = {
        "status": outcome["status"],
        "text": first.get("text"),
        "finish_reason": first.get("finish_reason"),
        "choices": outcome["choices"],
        "usage": outcome["usage"],
        "model": model,
        "revision": outcome["revision"],
        "seed": record.seed,
        "error": outcome["error"],
    }
    middle |= {name: outcome[name] for name in ON_REQUEST if name in outcome}
    return f'{{"custom_id":{record.custom_id_json},{to_json(middle)[1:-1]},"input":{record.input_json}}}\n'


def _is_stream(path: Path) -> bool:
    return (
        path.is_char_device()
        or path.is_fifo()
        or path.absolute().is_relative_to("/dev/fd")
        or str(path) == "/dev/stdout"
    )


@contextmanager
def _opened(target: str) -> Iterator[BinaryIO]:
    """A file is written aside and renamed, so that a failed export leaves no half of one."""
    if target == STDOUT:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif _is_stream(Path(target)):
        with Path(target).open("ab") as file:
            yield file
    else:
        path = Path(target).resolve()
        draft = path.with_name(f".tokenmill-{os.getpid()}.part")
        try:
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
