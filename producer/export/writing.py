"""Carries out an export: it reads a run's jobs from the store, filters them, and writes their rows to files."""

from collections.abc import Callable, Iterable
from datetime import datetime
from functools import partial

from fleet.errors import InputError
from fleet.protocol.results import JobRecord, StoredResult, parse_result
from fleet.store.database import Database
from fleet.store.records import read_pages
from fleet.store.reports import read_details
from fleet.store.runs import StoredRun
from producer.export.files import OutputFiles
from producer.export.openai_batch import batch_row
from producer.export.plan import Exported, ExportPlan
from producer.export.rows import Row, choice_rows, job_row, sft_rows

RowMaker = Callable[[JobRecord, StoredResult], Iterable[Row]]
"""Turns one job into its rows in one format."""

_BATCH_JOBS = 100  # A batch is small, so that its parsed JSON stays in the processor's cache.
_FORMATS_THAT_NEED_REQUESTS = ("sft", "openai")


def write_export(
    db: Database, run: StoredRun, plan: ExportPlan, on_progress: Callable[[int], None] | None = None
) -> Exported:
    """Export a run in input order. `on_progress` is called from time to time with the number of jobs done."""
    make_rows = _row_maker(db, run, plan)
    left_out = 0
    try:
        with OutputFiles(plan) as files:
            for page in read_pages(db, run, requests=plan.format in _FORMATS_THAT_NEED_REQUESTS):
                for start in range(0, len(page), _BATCH_JOBS):
                    left_out += _write_batch(page[start : start + _BATCH_JOBS], plan, make_rows, files)
                if on_progress:
                    on_progress(page[-1].number)
            paths = files.finish()
            return Exported(files.rows_written, paths, left_out)
    except BrokenPipeError:
        raise  # The reader has stopped, as `head` does. That is no fault of the output.
    except OSError as error:
        cause = error.strerror or error
        raise InputError(
            f"Cannot write {plan.target}: {cause}. The results are still stored in the run {run.name},"
            " so you can export them again.",
            code="output_not_writable",
        ) from error


def _write_batch(records: list[JobRecord], plan: ExportPlan, make_rows: RowMaker, files: OutputFiles) -> int:
    """Write the jobs that pass the plan's filters, and return how many of their choices the format could not use."""
    rows: list[Row] = []
    choice_count = 0
    for record in records:
        result = _filtered_result(record, plan)
        if result is not None:
            rows.extend(make_rows(record, result))
            choice_count += len(result["choices"]) or 1  # A job without any choice counts as one.
    files.write(rows)
    if plan.per_choice or plan.format == "sft":
        return choice_count - len(rows)
    return 0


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


def _row_maker(db: Database, run: StoredRun, plan: ExportPlan) -> RowMaker:
    """Choose how jobs become rows in the plan's format."""
    if plan.format == "sft":
        return sft_rows
    if plan.format == "openai":
        created_at = datetime.fromisoformat(read_details(db, run).created_at)
        created = int(created_at.timestamp())
        return lambda record, result: [batch_row(record, result, run, created)]
    if plan.per_choice:
        # Parquet's schema is fixed, so it has no room for the input's columns.
        return partial(choice_rows, model=run.model, with_input_columns=plan.format == "jsonl")
    return lambda record, result: [job_row(record, result, run.model)]
