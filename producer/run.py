"""A run, for Python: following it, reading it and controlling it."""

import os
import shlex
import time
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from typing import Any

from engine.results import FinishReason, Status
from fleet.durations import Duration, parse_duration
from fleet.errors import InputError
from fleet.protocol.json_text import to_json
from fleet.protocol.results import JobRecord
from fleet.store import control, records, runs
from fleet.store.reports import RunDetails, read_details
from fleet.store.runs import Progress
from fleet.streams.frames import Event
from producer.export.plan import Exported, ExportPlan, Format, check_names
from producer.link import Link
from producer.progress import as_finished, wait_for
from producer.result import Result


class Run:
    def __init__(self, client: object, link: Link, stored: runs.StoredRun, is_new: bool = False) -> None:
        self._client = client  # Its servers run as long as it lives.
        self._link, self._stored = link, stored
        self.name, self.model, self.total = stored.name, stored.model, stored.total
        self.is_new = is_new
        """False if `enqueue` found the same work, and added nothing."""

    def __repr__(self) -> str:
        return f"Run({self.name!r}, model={self.model!r}, total={self.total})"

    def status(self) -> Progress:
        """If the run was stopped while no worker lived, its saved texts become results first."""
        db = self._link.db
        progress = runs.read_progress(db, self._stored)
        if progress.run_state not in ("cancelled", "expired") or not runs.has_saved_text(db, self._stored):
            return progress
        from fleet.store.closing import close_runs

        close_runs(db, self.model)
        return runs.read_progress(db, self._stored)

    def details(self) -> RunDetails:
        return read_details(self._link.db, self._stored)

    def first_failure(self) -> Result | None:
        return (record := records.first_failure(self._link.db, self._stored)) and Result.of(record, self.model)

    def warn_if_unserved(self) -> None:
        self._link.supply(self.model).check()

    def wait(self, *, start_workers: bool = False) -> Progress:
        """Show progress until the run ends or pauses itself. Workers that this starts are stopped after it."""
        with self._link.providing(self.model) if start_workers else nullcontext(), self._link.db.patiently():
            wait_for(self._link.db, self._stored, self._link.supply(self.model))
        return self.status()

    def results(self) -> Iterator[Result]:
        """Every job's result, once, as they finish. If the run pauses itself, this raises InputError."""
        for record in as_finished(self._link.db, self._stored, self.status, self._link.supply(self.model)):
            yield Result.of(record, self.model)

    def read(self, job: str | None = None, limit: int | None = None) -> Iterator[Result]:
        """The jobs as they are now, in input order."""
        return (Result.of(record, self.model) for record in self.records(job, limit))

    def records(self, job: str | None = None, limit: int | None = None) -> Iterator[JobRecord]:
        """The same, as stored and with their requests."""
        self.status()
        numbers = range(1, self.total + 1)[:limit] if job is None else [self._number(job)]
        return records.read_records(self._link.db, self._stored, numbers, requests=True)

    def stream(self, job: str | None = None) -> Iterator[Event]:
        """The events of docs/streams.md, with every gap filled from the store."""
        from producer.follow import follow

        fleet, only = self._link.fleet, None if job is None else (self._number(job), job)
        self.status()
        with fleet.db.patiently():
            yield from follow(fleet, self._stored, only, self._link.supply(self.model).check)

    def export(
        self,
        target: str | os.PathLike[str],
        format: Format | None = None,
        *,
        status: Status | Collection[Status] = (),
        finish_reason: FinishReason | Collection[FinishReason] = (),
        per_choice: bool = False,
        shard_rows: int | None = None,
    ) -> Exported:
        return self.write(ExportPlan.of(os.fspath(target), format, status, finish_reason, per_choice, shard_rows))

    def write(self, plan: ExportPlan) -> Exported:
        from producer.export.writing import write_export

        self.status()
        return write_export(self._link.db, self._stored, plan)

    def cancel(self, job: str | None = None) -> bool:
        """Keeps finished results and partial text. False if the run or the job has ended already."""
        if job is None:
            return control.change_state(self._link.db, self._stored, "cancelled")
        from fleet.store.cancelling import cancel_job

        return cancel_job(self._link.db, self._stored, self._number(job))

    def pause(self) -> None:
        self._change("paused")

    def resume(self) -> None:
        self._change("active")

    def delete(self, *, only_unstarted: bool = False) -> None:
        control.delete_run(self._link.db, self._stored, only_unstarted=only_unstarted)

    def retry(
        self,
        *,
        finish_reason: FinishReason | Collection[FinishReason] = (),
        ids: str | int | Collection[str | int] | None = None,
        reseed: bool = False,
        timeout: Duration = None,
        deadline: Duration = None,
        **options: Any,
    ) -> int:
        """Queue again what did not succeed, or the choices or jobs named, and return how many jobs that is."""
        from fleet.store.retrying import RetryFilter, open_round
        from producer.intake.enqueue import announce
        from producer.intake.order import read_options
        from producer.retrying import Retry

        named = None if ids is None else frozenset(map(str, [ids] if isinstance(ids, str | int) else ids))
        changes = read_options({"timeout_s": parse_duration(timeout)} | options)
        reasons = check_names("finish reason", finish_reason, FinishReason)
        retry = Retry(changes, reasons, named, reseed)
        sieve, fleet = (
            RetryFilter(None if named is None else tuple(named), tuple(retry.finish_reasons)),
            self._link.fleet,
        )
        while (progress := self.status()).run_state in ("cancelled", "expired") and not progress.ended:
            time.sleep(0.1)  # Its owners are storing their partial text.
        count = open_round(
            fleet.db, self._stored, sieve, retry.redo, to_json(changes.given()), parse_duration(deadline)
        )
        announce(fleet, self._stored)
        return count

    def _number(self, job: str) -> int:
        return records.find_job(self._link.db, self._stored, str(job))

    def _change(self, state: runs.RunState) -> None:
        if not control.change_state(self._link.db, self._stored, state):
            raise InputError(
                f"The run {self.name} has ended already ({self.status().state})."
                f" To redo what did not succeed: producer retry {shlex.quote(self.name)}"
            )
