"""Reading jobs back, with their outcomes."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from engine.results import Result
from fleet.errors import InputError
from fleet.protocol.json_text import to_json
from fleet.protocol.results import JobRecord, dump_result, dump_status, load_result, merge_retry
from fleet.store.database import Database
from fleet.store.runs import LIVE_LEASE, RUN_STATE, StoredRun, unstarted_status

PAGE_JOBS = 1000
_PAGE_BYTES = 8 << 20

# A page also ends once it is large, as it soon is with log-probabilities.
_PAGE = f"""
    SELECT number, custom_id, seed, input, outcome, request, current,
           CASE WHEN number IN (SELECT unnest(numbers) FROM chunks WHERE run_id = %(run)s AND {LIVE_LEASE})
                THEN 'running' ELSE (SELECT {RUN_STATE} FROM runs WHERE id = %(run)s) END
    FROM (
        SELECT number, custom_id, seed, input, outcome, CASE WHEN %(requests)s THEN request END AS request,
               latest.round = j.round AS current, sum(size) OVER (ORDER BY number) - size AS before
        FROM jobs j LEFT JOIN LATERAL (
            SELECT outcome, round FROM results r WHERE (r.run_id, r.number) = (j.run_id, j.number)
            ORDER BY round DESC LIMIT 1
        ) latest ON true, LATERAL (SELECT octet_length(input) + coalesce(octet_length(outcome), 0) AS size) sizes
        WHERE run_id = %(run)s AND {{which}}
    ) page WHERE before < {_PAGE_BYTES} ORDER BY number
"""
_RANGE, _LISTED = (
    _PAGE.format(which="number BETWEEN %(first)s AND %(last)s"),
    _PAGE.format(which="number = ANY(%(numbers)s)"),
)

_ENDED_IN = f"""
    SELECT number FROM unnest(%(firsts)s::int[], %(lasts)s::int[]) AS gap (first, last), LATERAL (
        SELECT number FROM results r WHERE run_id = %(run)s AND number BETWEEN first AND last
            AND round = (SELECT round FROM jobs j WHERE (j.run_id, j.number) = (r.run_id, r.number))
        ORDER BY number LIMIT {PAGE_JOBS}) AS ended
    LIMIT {PAGE_JOBS}
"""

_FIRST_FAILED = """
    SELECT number FROM results JOIN jobs USING (run_id, number, round)
    WHERE run_id = %(run)s AND status = 'failed' ORDER BY number LIMIT 1
"""
_FIND_JOB = "SELECT number FROM jobs WHERE run_id = %(run)s AND custom_id = %(custom_id)s"


def read_pages(
    db: Database, run: StoredRun, numbers: Sequence[int] | None = None, requests: bool = False
) -> Iterator[list[JobRecord]]:
    """Jobs in input order, as `numbers` must be. No transaction stays open while the caller works."""
    numbers = range(1, run.total + 1) if numbers is None else numbers
    while page := numbers[:PAGE_JOBS]:
        if isinstance(page, range):
            rows = db.rows(_RANGE, run=run.id, requests=requests, first=page[0], last=page[-1])
        else:
            rows = db.rows(_LISTED, run=run.id, requests=requests, numbers=list(page))
        if not rows or rows[0][-1] == "deleted":
            raise InputError(f"The run {run.name} has been deleted.")
        yield [JobRecord._make(row[:6]) if row[6] else _without_result(row) for row in rows]
        numbers = numbers[len(rows) :]


def _without_result(row: tuple[Any, ...]) -> JobRecord:
    """A job whose retry was stopped before it ran keeps its earlier text."""
    number, custom_id, seed, written, earlier, request, _, state = row
    status = "running" if state == "running" else unstarted_status(state)
    outcome = dump_status(status)
    if earlier and status in ("cancelled", "expired"):
        outcome = dump_result(merge_retry(Result(status=status), load_result(earlier)))
    return JobRecord(number, custom_id, seed, written, outcome, request)


def read_records(
    db: Database, run: StoredRun, numbers: Sequence[int] | None = None, requests: bool = False
) -> Iterator[JobRecord]:
    return chain.from_iterable(read_pages(db, run, numbers, requests))


def read_record(db: Database, run: StoredRun, number: int) -> JobRecord:
    return next(read_records(db, run, [number]))


def ended_in(db: Database, run: StoredRun, gaps: list[range]) -> list[int]:
    """Some of the jobs in these ranges that have a result. Commits land out of order, so no cursor would do."""
    firsts, lasts = [gap[0] for gap in gaps], [gap[-1] for gap in gaps]
    return sorted(number for (number,) in db.rows(_ENDED_IN, run=run.id, firsts=firsts, lasts=lasts))


def find_job(db: Database, run: StoredRun, custom_id: str) -> int:
    stored = to_json(custom_id.encode(errors="replace").decode())  # An argument can hold any bytes.
    if not (rows := db.rows(_FIND_JOB, run=run.id, custom_id=stored)):
        raise InputError(f"The run {run.name} has no job {custom_id!r}. `producer show` lists its jobs.")
    return int(rows[0][0])


def first_failure(db: Database, run: StoredRun) -> JobRecord | None:
    return read_record(db, run, rows[0][0]) if (rows := db.rows(_FIRST_FAILED, run=run.id)) else None
