"""Reading jobs back, with their outcomes."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from fleet.errors import InputError
from fleet.json_text import to_json
from fleet.outcomes import Outcome, Record
from fleet.store.database import Database
from fleet.store.runs import LIVE_LEASE, RUN_STATE, Run, unstarted_status

PAGE_JOBS = 1000

_PAGE_BYTES = 8 << 20

# A page also ends once it is large, as it soon is with log-probabilities.
_PAGE = f"""
    SELECT number, custom_id, seed, input, outcome,
           CASE WHEN number IN (SELECT unnest(numbers) FROM chunks WHERE run_id = %(run)s AND {LIVE_LEASE})
                THEN 'running' ELSE (SELECT {RUN_STATE} FROM runs WHERE id = %(run)s) END
    FROM (
        SELECT number, custom_id, seed, input, outcome, sum(size) OVER (ORDER BY number) - size AS before
        FROM jobs j LEFT JOIN LATERAL (
            SELECT outcome FROM results r WHERE (r.run_id, r.number) = (j.run_id, j.number) ORDER BY round DESC LIMIT 1
        ) latest ON true, LATERAL (SELECT octet_length(input) + coalesce(octet_length(outcome), 0) AS size) sizes
        WHERE run_id = %(run)s AND number BETWEEN %(first)s AND %(last)s
    ) page WHERE before < {_PAGE_BYTES} ORDER BY number
"""

_FIRST_FAILED = "SELECT number FROM results WHERE run_id = %(run)s AND status = 'failed' ORDER BY number LIMIT 1"
_FIND_JOB = "SELECT number FROM jobs WHERE run_id = %(run)s AND custom_id = %(custom_id)s"
_REQUEST = "SELECT request FROM jobs WHERE run_id = %(run)s AND number = %(number)s"


def read_pages(db: Database, run: Run, numbers: range | None = None) -> Iterator[list[Record]]:
    """Jobs in input order. No transaction stays open while the caller works, however slow it is."""
    numbers = range(1, run.total + 1) if numbers is None else numbers
    while numbers:
        rows = db.rows(_PAGE, run=run.id, first=numbers[0], last=numbers[:PAGE_JOBS][-1])
        if not rows or rows[0][-1] == "deleted":
            raise InputError(f"The run {run.name} has been deleted.")
        yield [Record._make((*job, outcome or _without_result(state))) for *job, outcome, state in rows]
        numbers = numbers[len(rows) :]


def _without_result(state: Any) -> str:
    return Outcome.without_text("running" if state == "running" else unstarted_status(state))


def read_records(db: Database, run: Run, numbers: range | None = None) -> Iterator[Record]:
    return chain.from_iterable(read_pages(db, run, numbers))


def read_record(db: Database, run: Run, number: int) -> Record:
    return next(read_records(db, run, range(number, number + 1)))


def read_request(db: Database, run: Run, number: int) -> str | None:
    request: str | None = db.rows(_REQUEST, run=run.id, number=number)[0][0]
    return request


def find_job(db: Database, run: Run, custom_id: str) -> int:
    stored = to_json(custom_id.encode(errors="replace").decode())  # An argument can hold any bytes.
    if not (rows := db.rows(_FIND_JOB, run=run.id, custom_id=stored)):
        raise InputError(f"The run {run.name} has no job {custom_id!r}. `producer show` lists its jobs.")
    return int(rows[0][0])


def first_failure(db: Database, run: Run) -> Record | None:
    return read_record(db, run, rows[0][0]) if (rows := db.rows(_FIRST_FAILED, run=run.id)) else None
