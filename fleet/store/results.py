"""Writing results exactly once, and reading them back."""

import json
from collections.abc import Iterator

from sqlalchemy import Connection, Row, text

from fleet.json_text import to_json
from fleet.outcomes import Outcome, Record
from fleet.store.database import Database
from fleet.store.runs import Run

_PAGE_JOBS = 1000

# The first write wins, and only rows that were inserted count as usage.
_INSERT = text("""
    WITH inserted AS (
        INSERT INTO results
            (run_id, number, status, outcome, prompt_tokens, completion_tokens, cached_tokens, worker)
        SELECT *, :worker FROM unnest(
            CAST(:runs AS bigint[]), CAST(:numbers AS int[]), CAST(:statuses AS text[]), CAST(:outcomes AS text[]),
            CAST(:prompt AS bigint[]), CAST(:completion AS bigint[]), CAST(:cached AS bigint[]))
        ON CONFLICT DO NOTHING
        RETURNING run_id, number, status, prompt_tokens, completion_tokens, cached_tokens, worker
    ), outdated AS (
        DELETE FROM snapshots s USING inserted i WHERE (s.run_id, s.number) = (i.run_id, i.number)
    )
    INSERT INTO usage (run_id, worker, day, status, jobs, prompt_tokens, completion_tokens, cached_tokens)
    SELECT run_id, worker, (now() AT TIME ZONE 'UTC')::date, status,
           count(*), sum(prompt_tokens), sum(completion_tokens), sum(cached_tokens)
    FROM inserted GROUP BY run_id, worker, status
    ON CONFLICT (run_id, worker, day, status) DO UPDATE SET
        jobs = usage.jobs + excluded.jobs,
        prompt_tokens = usage.prompt_tokens + excluded.prompt_tokens,
        completion_tokens = usage.completion_tokens + excluded.completion_tokens,
        cached_tokens = usage.cached_tokens + excluded.cached_tokens
""")

_PAGE = text("""
    SELECT j.number, j.custom_id, j.seed, j.input,
           (SELECT outcome FROM results r WHERE (r.run_id, r.number) = (j.run_id, j.number)
            ORDER BY round DESC LIMIT 1) AS outcome,
           j.number IN (SELECT unnest(numbers) FROM chunks
                        WHERE run_id = :run AND state = 'leased' AND expires_at > now()) AS running
    FROM jobs j WHERE j.run_id = :run AND j.number BETWEEN :first AND :last ORDER BY j.number
""")

_FIRST_FAILED = text("SELECT number FROM results WHERE run_id = :run AND status = 'failed' ORDER BY number LIMIT 1")


def insert_results(connection: Connection, worker: str, results: list[tuple[int, int, Outcome]]) -> None:
    """Each result is (run id, job number, outcome)."""
    if not results:
        return
    runs, numbers, outcomes = zip(*results, strict=True)
    columns = {
        "runs": list(runs),
        "numbers": list(numbers),
        "statuses": [outcome.status for outcome in outcomes],
        "outcomes": [to_json(outcome.as_dict()) for outcome in outcomes],
        "prompt": [outcome.usage.prompt_tokens for outcome in outcomes],
        "completion": [outcome.usage.completion_tokens for outcome in outcomes],
        "cached": [outcome.usage.cached_tokens for outcome in outcomes],
    }
    connection.execute(_INSERT, {"worker": worker, **columns})


def read_records(db: Database, run: Run, numbers: range | None = None) -> Iterator[Record]:
    """Jobs in input order. No transaction stays open while the caller works, however slow it is."""
    numbers = range(1, run.total + 1) if numbers is None else numbers
    for first in numbers[::_PAGE_JOBS]:
        page = {"run": run.id, "first": first, "last": min(first + _PAGE_JOBS, numbers.stop) - 1}
        with db.transaction() as connection:
            rows = connection.execute(_PAGE, page).all()
        yield from map(_record, rows)


def read_record(db: Database, run: Run, number: int) -> Record:
    return next(read_records(db, run, range(number, number + 1)))


def first_failure(db: Database, run: Run) -> Record | None:
    with db.transaction() as connection:
        number = connection.scalar(_FIRST_FAILED, {"run": run.id})
    return read_record(db, run, number) if number else None


def _record(row: Row[tuple[int, str, int, str, str | None, bool]]) -> Record:
    outcome = Outcome.loads(row.outcome) if row.outcome else Outcome("running" if row.running else "queued")
    return Record(row.number, json.loads(row.custom_id), row.seed, json.loads(row.input), outcome)
