"""What runs have used, and how their results came about. These read sums, never jobs."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from fleet.store.database import Database
from fleet.store.runs import PRIORITIES, StoredRun

Grouping = Literal["run", "model", "worker", "day"]

_GROUPS = {"run": "name", "model": "model", "worker": "worker", "day": "day::text"}
_USAGE = """
    SELECT {group}, sum(jobs)::bigint, sum(prompt_tokens)::bigint, sum(completion_tokens)::bigint,
           sum(cached_tokens)::bigint, round(sum(seconds)::numeric, 3)::float
    FROM runs JOIN (
        SELECT run_id, worker, day, jobs, prompt_tokens, completion_tokens, cached_tokens, 0 AS seconds FROM usage
        UNION ALL SELECT run_id, worker, day, 0, 0, 0, 0, seconds FROM stints
    ) AS spent ON run_id = id
    WHERE state <> 'deleted' AND id = coalesce(%(run)s, id) GROUP BY 1 ORDER BY 1
"""

_SETTINGS = (
    "SELECT options, retry_options, seed, timeout_s, priority, deadline_at, created_at FROM runs WHERE id = %(run)s"
)
_SETUPS = "SELECT setup, bool_or(has_results) FROM stints WHERE run_id = %(run)s GROUP BY setup ORDER BY max(day)"
_TALLIES = """
    SELECT kind, label, sum(count)::bigint, min(example) FROM tallies WHERE run_id = %(run)s
    GROUP BY kind, label HAVING sum(count) > 0 ORDER BY 3 DESC, label
"""
_MUST_AGREE = {"revision": "weights", "dtype": "precisions", "template": "chat templates"}


@dataclass(frozen=True, slots=True)
class UsageRow:
    key: str
    """The run, model, worker or day."""
    jobs: int
    """Results, those that a retry replaced included."""
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    worker_time_s: float


@dataclass(frozen=True, slots=True)
class ErrorCount:
    code: str
    count: int
    example: str


@dataclass(frozen=True, slots=True)
class RunDetails:
    options: dict[str, Any]
    """The run's defaults over the model's. A row's own come on top."""
    retry_options: dict[str, Any] | None
    seed: int
    priority: str
    created_at: str
    deadline_at: str | None
    finish_reasons: dict[str, int]
    errors: list[ErrorCount]
    warnings: list[str]


def read_usage(db: Database, by: Grouping, run: StoredRun | None) -> list[UsageRow]:
    rows = db.rows(_USAGE.format(group=_GROUPS[by]), run=run and run.id)
    return [UsageRow(*row) for row in rows if any(row[1:])]


def read_details(db: Database, run: StoredRun) -> RunDetails:
    ((given, retried, seed, timeout_s, priority, deadline_at, created_at),) = db.rows(_SETTINGS, run=run.id)
    setups = [(json.loads(setup), has_results) for setup, has_results in db.rows(_SETUPS, run=run.id)]
    options = (setups[-1][0].get("defaults", {}) if setups else {}) | ({"timeout_s": timeout_s} if timeout_s else {})
    used = {name: sorted({setup.get(name, "") for setup, has_results in setups if has_results}) for name in _MUST_AGREE}
    tallies = db.rows(_TALLIES, run=run.id)
    return RunDetails(
        options=options | json.loads(given),
        retry_options=json.loads(retried) if retried else None,
        seed=seed,
        priority=PRIORITIES[priority],
        created_at=created_at.isoformat(timespec="seconds"),
        deadline_at=deadline_at and deadline_at.isoformat(timespec="seconds"),
        finish_reasons={label: count for kind, label, count, _ in tallies if kind == "finish_reason"},
        errors=[ErrorCount(label, count, json.loads(text)) for kind, label, count, text in tallies if kind == "error"],
        warnings=[
            f"The results came from different {_MUST_AGREE[name]}: {' and '.join(values)}."
            for name, values in used.items()
            if len(values) > 1
        ],
    )
