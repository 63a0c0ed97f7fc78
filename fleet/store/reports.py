"""Reports on runs: their token usage, their settings, and how their jobs ended.

They read stored sums and never the jobs, so they are as quick for any size of run.
"""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple

from fleet.store.database import Database
from fleet.store.runs import PRIORITIES, StoredRun, run_deleted_error

Grouping = Literal["run", "model", "worker", "day"]

_GROUP_COLUMNS = {"run": "name", "model": "model", "worker": "worker", "day": "day::text"}

_USAGE = """
    SELECT {group_column} AS key, sum(jobs)::bigint AS jobs, sum(prompt_tokens)::bigint AS prompt_tokens,
           sum(completion_tokens)::bigint AS completion_tokens, sum(cached_tokens)::bigint AS cached_tokens,
           round(sum(seconds)::numeric, 3)::float AS worker_time_s
    FROM runs JOIN (
        SELECT run_id, worker, day, jobs, prompt_tokens, completion_tokens, cached_tokens, 0 AS seconds FROM usage
        UNION ALL SELECT run_id, worker, day, 0, 0, 0, 0, seconds FROM stints
    ) AS spent ON run_id = id
    WHERE state <> 'deleted' AND id = coalesce(%(run)s, id) GROUP BY 1 ORDER BY 1
"""

_RUN_SETTINGS = """
    SELECT options, retry_options, seed, timeout_s, priority, deadline_at, created_at FROM runs WHERE id = %(run)s
"""

_WORKER_SETUPS = """
    SELECT setup, bool_or(has_results) FROM stints WHERE run_id = %(run)s GROUP BY setup ORDER BY max(day)
"""

_COUNTERS = """
    SELECT kind, label, sum(count)::bigint, min(example) FROM tallies WHERE run_id = %(run)s
    GROUP BY kind, label HAVING sum(count) > 0 ORDER BY 3 DESC, label
"""

# These are the parts of a worker's setup that should be the same for a whole run, with their names in a warning.
_SHOULD_AGREE = {"revision": "weights", "dtype": "precisions", "template": "chat templates"}


@dataclass(frozen=True, slots=True)
class UsageRow:
    """What one run, model, worker or day has used."""

    key: str
    """The run, model, worker or day."""
    jobs: int
    """The number of results, including those that a retry has replaced."""
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    worker_time_s: float


@dataclass(frozen=True, slots=True)
class ErrorCount:
    """How many jobs failed with one error code, and the message of one of them."""

    code: str
    count: int
    example: str


@dataclass(frozen=True, slots=True)
class RunDetails:
    """A run's settings, and how its jobs have ended so far."""

    options: dict[str, Any]
    """The model's defaults, overridden by the run's. A row's own options override both."""
    retry_options: dict[str, Any] | None
    seed: int
    priority: str
    created_at: str
    deadline_at: str | None
    finish_reasons: dict[str, int]
    errors: list[ErrorCount]
    warnings: list[str]


class _RunSettings(NamedTuple):
    options: str
    retry_options: str | None
    seed: int
    timeout_s: float | None
    priority: int
    deadline_at: datetime | None
    created_at: datetime


class _WorkerSetup(NamedTuple):
    """What some worker has generated with: the revision, the dtype, the chat template and the model's defaults."""

    fields: dict[str, Any]
    has_results: bool


def read_usage(db: Database, by: Grouping, run: StoredRun | None) -> list[UsageRow]:
    """The usage of one run, or of all. Groups that have used nothing are left out."""
    statement = _USAGE.format(group_column=_GROUP_COLUMNS[by])
    run_id = run.id if run else None
    return [row for row in db.rows_as(UsageRow, statement, run=run_id) if _has_used_anything(row)]


def read_details(db: Database, run: StoredRun) -> RunDetails:
    found = db.rows_as(_RunSettings, _RUN_SETTINGS, run=run.id)
    if not found:
        raise run_deleted_error(run)
    settings = found[0]
    setups = [
        _WorkerSetup(json.loads(setup_json), has_results)
        for setup_json, has_results in db.rows(_WORKER_SETUPS, run=run.id)
    ]
    finish_reasons = {}
    errors = []
    for kind, label, count, example_json in db.rows(_COUNTERS, run=run.id):
        if kind == "finish_reason":
            finish_reasons[label] = count
        elif kind == "error":
            errors.append(ErrorCount(label, count, json.loads(example_json)))
    return RunDetails(
        options=_effective_options(settings, setups),
        retry_options=json.loads(settings.retry_options) if settings.retry_options else None,
        seed=settings.seed,
        priority=PRIORITIES[settings.priority],
        created_at=_timestamp(settings.created_at),
        deadline_at=_timestamp(settings.deadline_at) if settings.deadline_at else None,
        finish_reasons=finish_reasons,
        errors=errors,
        warnings=_mixed_setup_warnings(setups),
    )


def _has_used_anything(row: UsageRow) -> bool:
    return any((row.jobs, row.prompt_tokens, row.completion_tokens, row.cached_tokens, row.worker_time_s))


def _timestamp(moment: datetime) -> str:
    return moment.isoformat(timespec="seconds")


def _effective_options(settings: _RunSettings, setups: list[_WorkerSetup]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if setups:
        latest_setup = setups[-1]
        options.update(latest_setup.fields.get("defaults", {}))
    if settings.timeout_s:
        options["timeout_s"] = settings.timeout_s
    options.update(json.loads(settings.options))
    return options


def _mixed_setup_warnings(setups: list[_WorkerSetup]) -> list[str]:
    warnings = []
    for field_name, description in _SHOULD_AGREE.items():
        values = sorted({setup.fields.get(field_name, "") for setup in setups if setup.has_results})
        if len(values) > 1:
            warnings.append(f"The results came from different {description}: {' and '.join(values)}.")
    return warnings
