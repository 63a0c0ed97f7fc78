"""What to export, and where. A plan is checked before any work is spent on it."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, get_args

from engine.results import FinishReason, Status
from fleet.errors import InputError

Format = Literal["jsonl", "parquet", "sft", "openai"]

STDOUT = "-"
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2", ".xz": "xz"}
_OTHER_FORMATS = {".arrow", ".csv", ".tsv", ".xlsx", ".zip"}


@dataclass(frozen=True, slots=True)
class Exported:
    rows: int
    files: list[Path]
    left_out: int
    """Choices that `sft` or `per_choice` could not use. A job without any counts as one."""


@dataclass(frozen=True, slots=True)
class ExportPlan:
    target: str
    format: Format
    statuses: frozenset[str] = frozenset()
    finish_reasons: frozenset[str] = frozenset()
    per_choice: bool = False
    shard_rows: int | None = None

    @classmethod
    def of(
        cls,
        target: str,
        format: Format | None,
        statuses: str | Collection[str],
        finish_reasons: str | Collection[str],
        per_choice: bool,
        shard_rows: int | None,
    ) -> Self:
        """Without a `format`, the file's extension says it."""
        name = Path(target.lower())
        suffix = Path(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix
        format = format or ("parquet" if suffix == ".parquet" else "jsonl")
        check_names("format", format, Format)
        if suffix in _OTHER_FORMATS:
            raise InputError(f"There is no export as {suffix}. Give it a name that ends in .jsonl or .parquet.")
        if (suffix == ".parquet" and format != "parquet") or (format == "parquet" and suffix in (".json", ".jsonl")):
            raise InputError(f"The format {format} is no {suffix} file. Change the name's ending.")
        if format == "parquet" and name.suffix in COMPRESSIONS:
            raise InputError(f"Parquet is compressed already. Leave out {name.suffix}.")
        if per_choice and format == "openai":
            raise InputError("OpenAI Batch output has a line for each job. Leave out --per-choice.")
        filters = check_names("status", statuses, Status), check_names("finish reason", finish_reasons, FinishReason)
        plan = cls(target, format, *filters, per_choice, shard_rows)
        plan._check_place()
        return plan

    @property
    def is_stream(self) -> bool:
        path = Path(self.target)
        special = self.target in (STDOUT, "/dev/stdout") or path.absolute().is_relative_to("/dev/fd")
        return special or path.is_char_device() or path.is_fifo()

    def check_spares(self, inputs: list[Path]) -> None:
        if not self.is_stream and Path(self.target).resolve() in {path.resolve() for path in inputs}:
            raise InputError(f"The export would replace its own input, {self.target}. Name another file.")

    def _check_place(self) -> None:
        path = Path(self.target)
        if self.shard_rows is not None and (self.shard_rows < 1 or self.is_stream):
            raise InputError("--shard-rows takes 1 or more, and needs a file's name to number.")
        if self.is_stream:
            return
        if "://" in self.target:
            raise InputError("An export is written to a local file. Upload it afterwards, or pipe it from -o -.")
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file, such as {path / 'out.jsonl'}.")
        if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise InputError(f"Cannot write {path}: {path.parent} is no folder that you can write to.")


def check_names(what: str, given: str | Collection[str], known: Any) -> frozenset[str]:
    """One name or several, also with commas between them."""
    names = frozenset(
        name.strip() for item in ([given] if isinstance(given, str) else given) for name in item.split(",")
    )
    if unknown := names - set(get_args(known)):
        raise InputError(f"There is no {what} {min(unknown)!r}. Choose from {', '.join(get_args(known))}.")
    return names
