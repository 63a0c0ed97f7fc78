"""Writing a run by a plan."""

from collections.abc import Callable, Iterable
from datetime import datetime

from pydantic_core import from_json

from fleet.errors import InputError
from fleet.protocol.results import JobRecord
from fleet.store.database import Database
from fleet.store.records import read_pages
from fleet.store.reports import read_details
from fleet.store.runs import StoredRun
from producer.export.files import Files
from producer.export.openai_batch import batch_row
from producer.export.plan import Exported, ExportPlan
from producer.export.shapes import Row, choice_rows, job_row, sft_rows

_JOBS_AT_ONCE = 100  # So that their parsed JSON stays in the processor's cache.


def write_export(
    db: Database, run: StoredRun, plan: ExportPlan, on_progress: Callable[[int], None] | None = None
) -> Exported:
    shape, left_out = _shape(db, run, plan), 0
    by_choice = plan.per_choice or plan.format == "sft"
    try:
        with Files(plan) as files:
            for page in read_pages(db, run, requests=plan.format in ("sft", "openai")):
                for start in range(0, len(page), _JOBS_AT_ONCE):
                    part = page[start : start + _JOBS_AT_ONCE]
                    jobs = [(record, outcome) for record in part if (outcome := _filtered(record, plan))]
                    rows = [row for job in jobs for row in shape(*job)]
                    left_out += sum(len(outcome["choices"]) or 1 for _, outcome in jobs) - len(rows) if by_choice else 0
                    files.write(rows)
                if on_progress:
                    on_progress(page[-1].number)
            return Exported(files.rows, files.finish(), left_out)
    except BrokenPipeError:
        raise
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"Cannot write {plan.target}: {cause}. The results stay in the run {run.name}.") from error


def _filtered(record: JobRecord, plan: ExportPlan) -> Row | None:
    """The job's outcome with the choices that are wanted, or None if nothing of it is."""
    outcome: Row = from_json(record.outcome_json, cache_strings="keys")
    if plan.statuses and outcome["status"] not in plan.statuses:
        return None
    if plan.finish_reasons:
        outcome["choices"] = [choice for choice in outcome["choices"] if choice["finish_reason"] in plan.finish_reasons]
    return outcome if outcome["choices"] or not plan.finish_reasons else None


def _shape(db: Database, run: StoredRun, plan: ExportPlan) -> Callable[[JobRecord, Row], Iterable[Row]]:
    if plan.format == "sft":
        return sft_rows
    if plan.format == "openai":
        created = int(datetime.fromisoformat(read_details(db, run).created_at).timestamp())
        return lambda record, outcome: (batch_row(record, outcome, run, created),)
    if plan.per_choice:
        return lambda record, outcome: choice_rows(record, outcome, run.model, flat=plan.format == "jsonl")
    return lambda record, outcome: (job_row(record, outcome, run.model),)
