"""Storing a new run: all of it in one transaction, or none."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import Connection, text

from fleet.errors import InputError
from fleet.outcomes import Outcome
from fleet.store.database import Database, lock
from fleet.store.results import insert_results
from fleet.store.runs import RUN_COLUMNS, Run

_FIND = text(f"""
    SELECT {RUN_COLUMNS}, work FROM runs
    WHERE name = :name OR (work = :work AND NOT :named) ORDER BY work = :work DESC, id DESC LIMIT 1
""")

_INSERT = text(f"""
    INSERT INTO runs (name, work, model, options, seed, timeout_s, total)
    VALUES (:name, :work, :model, :options, :seed, :timeout_s, :total) RETURNING {RUN_COLUMNS}
""")

_SET_TIMEOUT = text("UPDATE runs SET timeout_s = coalesce(:timeout_s, timeout_s) WHERE id = :run")

_REPEATED_IDS = text("""
    SELECT custom_id, (array_agg(line ORDER BY line))[1:5] FROM jobs WHERE run_id = :run
    GROUP BY custom_id HAVING count(*) > 1 ORDER BY min(line) LIMIT 5
""")


@dataclass(frozen=True, slots=True)
class NewRun:
    name: str
    named: bool
    """Whether the user chose the name. If not, any run of the same work is this run."""
    work: str
    model: str
    options: str
    seed: int
    timeout_s: float | None
    total: int


@dataclass(frozen=True, slots=True)
class Batch:
    """Consecutive jobs, with the chunks that hold the valid ones and the outcomes of the rest."""

    jobs: list[tuple[int, int, str, int, str, str | None]]  # number, line, custom id, seed, input, request
    chunks: list[list[int]]
    skipped: list[tuple[int, Outcome]]


def store_run(db: Database, new: NewRun, batches: Iterable[Batch]) -> tuple[Run, bool]:
    """Return the run, and whether it is new. Of a run that exists, only the timeout changes."""
    with db.transaction() as connection:
        lock(connection, f"work:{new.work}")
        lock(connection, f"name:{new.name}")
        if found := connection.execute(_FIND, asdict(new)).first():
            if found.work != new.work:
                raise InputError(
                    f"The run {new.name!r} has other rows, options or another model. Choose another --name."
                )
            connection.execute(_SET_TIMEOUT, {"timeout_s": new.timeout_s, "run": found.id})
            return Run(*found[:-1]), False
        run = Run(*connection.execute(_INSERT, asdict(new)).one())
        for batch in batches:
            _copy(connection, "jobs (run_id, number, line, custom_id, seed, input, request)", run, batch.jobs)
            _copy(connection, "chunks (run_id, numbers)", run, ((numbers,) for numbers in batch.chunks))
            insert_results(connection, "", [(run.id, number, outcome) for number, outcome in batch.skipped])
        if repeated := connection.execute(_REPEATED_IDS, {"run": run.id}).all():
            places = "".join(
                f"\n  lines {' and '.join(map(str, lines))} have the custom_id {custom_id}"
                for custom_id, lines in repeated
            )
            raise InputError(f"Nothing was enqueued. Give each row a custom_id of its own:{places}")
        return run, True


def _copy(connection: Connection, target: str, run: Run, rows: Iterable[tuple[object, ...]]) -> None:
    driver: Any = connection.connection.driver_connection
    with driver.cursor() as cursor, cursor.copy(f"COPY {target} FROM STDIN") as copy:
        for row in rows:
            copy.write_row((run.id, *row))
