"""Reading jobs back, with their outcomes."""

from collections.abc import Iterator

from fleet.errors import InputError
from fleet.json_text import to_json
from fleet.outcomes import Outcome, Record
from fleet.store.database import Database
from fleet.store.runs import LIVE_LEASE, RUN_STATE, Run, unstarted_status

PAGE_JOBS = 1000

_PAGE = f"""
    SELECT number, custom_id, seed, input,
           (SELECT outcome FROM results r WHERE (r.run_id, r.number) = (j.run_id, j.number)
            ORDER BY round DESC LIMIT 1),
           CASE WHEN number IN (SELECT unnest(numbers) FROM chunks WHERE run_id = %(run)s AND {LIVE_LEASE})
                THEN 'running' ELSE (SELECT {RUN_STATE} FROM runs WHERE id = %(run)s) END
    FROM jobs j WHERE run_id = %(run)s AND number BETWEEN %(first)s AND %(last)s ORDER BY number
"""

_FIRST_FAILED = "SELECT number FROM results WHERE run_id = %(run)s AND status = 'failed' ORDER BY number LIMIT 1"
_FIND_JOB = "SELECT number FROM jobs WHERE run_id = %(run)s AND custom_id = %(custom_id)s"
_REQUEST = "SELECT request FROM jobs WHERE run_id = %(run)s AND number = %(number)s"


def read_records(db: Database, run: Run, numbers: range | None = None) -> Iterator[Record]:
    """Jobs in input order. No transaction stays open while the caller works, however slow it is."""
    numbers = range(1, run.total + 1) if numbers is None else numbers
    for first in numbers[::PAGE_JOBS]:
        end = min(first + PAGE_JOBS, numbers.stop)
        rows = db.rows(_PAGE, run=run.id, first=first, last=end - 1)
        if len(rows) < end - first or rows[0][-1] == "deleted":
            raise InputError(f"The run {run.name} has been deleted.")
        for number, custom_id, seed, row, outcome, state in rows:
            status = "running" if state == "running" else unstarted_status(state)
            yield Record(number, custom_id, seed, row, outcome or Outcome.without_text(status))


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
