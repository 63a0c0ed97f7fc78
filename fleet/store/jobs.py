"""Looking up one job."""

from sqlalchemy import text

from engine.prompts import Prompt
from fleet.errors import InputError
from fleet.jobs import Request
from fleet.json_text import to_json
from fleet.store.database import Database
from fleet.store.runs import Run

_FIND_JOB = text("SELECT number FROM jobs WHERE run_id = :run AND custom_id = :custom_id")
_REQUEST = text("SELECT request FROM jobs WHERE run_id = :run AND number = :number")


def read_prompt(db: Database, run: Run, number: int) -> Prompt | None:
    with db.transaction() as connection:
        request = connection.scalar(_REQUEST, {"run": run.id, "number": number})
    return Request.loads(request).prompt if request else None


def find_job(db: Database, run: Run, custom_id: str) -> int:
    stored = to_json(custom_id).encode(errors="replace").decode()  # An argument can hold any bytes.
    with db.transaction() as connection:
        number: int | None = connection.scalar(_FIND_JOB, {"run": run.id, "custom_id": stored})
    if number is None:
        raise InputError(f"The run {run.name} has no job {custom_id!r}. `producer show` lists its jobs.")
    return number
