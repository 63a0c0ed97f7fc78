"""Carries out an export: it reads a run's jobs from the store, filters them, and writes their rows to files."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from functools import partial

from fleet.errors import InputError
from fleet.local.disks import describe_full_disk, is_no_room
from fleet.protocol.results import JobRecord, StoredResult, parse_result
from fleet.store.database import Database
from fleet.store.records import read_pages
from fleet.store.reports import read_details
from fleet.store.runs import StoredRun
from producer.export.files import OutputFiles
from producer.export.gaps import Gaps, warn_of_gaps
from producer.export.head import Head, warn_of_misfits
from producer.export.openai_batch import batch_row
from producer.export.plan import STDOUT, Exported, ExportPlan
from producer.export.rows import Row, choice_rows, job_row
from producer.export.sft import sft_rows

RowMaker = Callable[[JobRecord, StoredResult], Iterable[Row]]
"""Turns one job into its rows in one format."""
OnProgress = Callable[[int], None]

_BATCH_JOBS = 100  # A batch is small, so that its parsed JSON stays in the processor's cache.
_FORMATS_THAT_NEED_REQUESTS = ("sft", "openai")
_MAX_ATTEMPTS = 3  # Rows that are moved into the head can push others out of it.


def write_export(db: Database, run: StoredRun, plan: ExportPlan, on_progress: OnProgress | None = None) -> Exported:
    """Export a run in input order. `on_progress` is called from time to time with the number of jobs done."""
    try:
        return _write_files(db, run, plan, on_progress)
    except BrokenPipeError:
        raise  # The reader has stopped, as `head` does. That is no fault of the output.
    except OSError as error:
        raise InputError(
            f"{_describe_failure(plan, error)} The results are still stored in the run {run.name},"
            " so you can export them again.",
            code="output_not_writable",
        ) from error


def _describe_failure(plan: ExportPlan, error: OSError) -> str:
    target = "to stdout" if plan.target == STDOUT else plan.target
    failure = f"Cannot write {target}: {error.strerror or error}."
    if is_no_room(error) and not plan.is_stream:
        return f"{failure} {describe_full_disk(plan.folder)}"
    return failure


def _write_files(db: Database, run: StoredRun, plan: ExportPlan, on_progress: OnProgress | None) -> Exported:
    """Write the export. If datasets could not load it, but could with another head, write it again with that."""
    head = Head()
    for attempt in range(1, _MAX_ATTEMPTS + 1):
        source = _RowSource(db, run, plan)
        with OutputFiles(plan) as files:
            for rows in head.apply(source.batches(on_progress)):
                files.write(rows)
            misfits = files.load_check.misfits
            mended_head = head.mended(misfits, plan)
            if mended_head == head or attempt == _MAX_ATTEMPTS:
                paths = files.finish()
                break
        head = mended_head
    warn_of_gaps(source.gaps, run.name)
    head.report()
    if misfits:
        warn_of_misfits(misfits, plan)
    return Exported(files.rows_written, paths, source.left_out)


class _RowSource:
    """Makes the rows of a run's jobs that pass the plan's filters, and counts what the rows lack."""

    def __init__(self, db: Database, run: StoredRun, plan: ExportPlan) -> None:
        self._db = db
        self._run = run
        self._plan = plan
        self.left_out = 0
        """How many choices the format could not use."""
        self.gaps = Gaps()
        self._make_rows = _row_maker(db, run, plan, self.gaps)

    def batches(self, on_progress: OnProgress | None) -> Iterator[list[Row]]:
        needs_requests = self._plan.with_prompt or self._plan.format in _FORMATS_THAT_NEED_REQUESTS
        for page in read_pages(self._db, self._run, requests=needs_requests):
            for start in range(0, len(page), _BATCH_JOBS):
                yield self._batch(page[start : start + _BATCH_JOBS])
            if on_progress:
                on_progress(page[-1].number)

    def _batch(self, records: list[JobRecord]) -> list[Row]:
        plan = self._plan
        make_rows = self._make_rows_with_prompt if plan.with_prompt else self._make_rows
        rows: list[Row] = []
        choice_count = 0
        for record in records:
            result = _filtered_result(record, plan)
            if result is not None:
                rows.extend(make_rows(record, result))
                choice_count += len(result["choices"]) or 1  # A job without any choice counts as one.
        if plan.per_choice or plan.format == "sft":
            self.left_out += choice_count - len(rows)
        return rows

    def _make_rows_with_prompt(self, record: JobRecord, result: StoredResult) -> list[Row]:
        rows = list(self._make_rows(record, result))
        rendered_prompt = record.rendered_prompt(result)
        if rows and rendered_prompt is None:
            self.gaps["no_rendered_prompt"] += 1
        for row in rows:
            row["rendered_prompt"] = rendered_prompt
        return rows


def _filtered_result(record: JobRecord, plan: ExportPlan) -> StoredResult | None:
    """Return the job's result with only the choices that the plan wants, or None if it wants nothing of the job."""
    result = parse_result(record.outcome_json)
    if plan.statuses and result["status"] not in plan.statuses:
        return None
    if plan.finish_reasons:
        result["choices"] = [choice for choice in result["choices"] if choice["finish_reason"] in plan.finish_reasons]
        if not result["choices"]:
            return None
    return result


def _row_maker(db: Database, run: StoredRun, plan: ExportPlan, gaps: Gaps) -> RowMaker:
    """Choose how jobs become rows in the plan's format."""
    if plan.format == "sft":
        return partial(sft_rows, gaps=gaps)
    if plan.format == "openai":
        created_at = datetime.fromisoformat(read_details(db, run).created_at)
        created = int(created_at.timestamp())
        return lambda record, result: [batch_row(record, result, run, created)]
    if plan.per_choice:
        # Parquet's schema is fixed, so it has no room for the input's columns.
        return partial(choice_rows, model=run.model, with_input_columns=plan.format == "jsonl")
    return lambda record, result: [job_row(record, result, run.model)]
