"""Storing a new run: all of it in one transaction, or none."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import Connection, text

from engine.results import Result
from fleet.errors import InputError
from fleet.store.database import Database, lock
from fleet.store.results import JobResult, insert_results
from fleet.store.runs import RUN_COLUMNS, RUN_STATE, StoredRun

JobRow = tuple[int, int, str, int, str, str | None]
"""Number, line, custom id, seed, input and request. The texts are JSON."""

_DEADLINE = "now() + make_interval(secs => :deadline_s)"

_FIND = text(f"""
    SELECT {RUN_COLUMNS}, work FROM runs
    WHERE name = :name OR (work = :work AND NOT :named) ORDER BY work = :work DESC, id DESC LIMIT 1
""")

_INSERT = text(f"""
    INSERT INTO runs (name, work, model, options, seed, timeout_s, total, priority, deadline_at)
    VALUES (:name, :work, :model, :options, :seed, :timeout_s, :total, coalesce(:priority, 1), {_DEADLINE})
    RETURNING {RUN_COLUMNS}
""")

_UPDATE = text(f"""
    UPDATE runs SET timeout_s = coalesce(:timeout_s, timeout_s), priority = coalesce(:priority, priority),
                    deadline_at = coalesce({_DEADLINE}, deadline_at)
    WHERE id = :run AND finished_at IS NULL AND {RUN_STATE} <> 'expired'
""")

_REPEATED_IDS = text("""
    SELECT custom_id, (array_agg(line ORDER BY line))[1:5] FROM jobs WHERE run_id = :run AND custom_id = ANY(ARRAY(
        SELECT custom_id FROM jobs WHERE run_id = :run GROUP BY custom_id HAVING count(*) > 1 LIMIT 5))
    GROUP BY custom_id ORDER BY min(line)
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
    priority: int | None = None
    deadline_s: float | None = None


@dataclass(frozen=True, slots=True)
class EncodedJobs:
    """Consecutive jobs, with the chunks that hold the valid ones and the outcomes of the rest."""

    jobs: str
    """From `encode_jobs`."""
    chunks: list[list[int]]
    skipped: list[tuple[int, Result]]


def store_run(
    db: Database, new: NewRun, batches: Iterable[EncodedJobs], name_lines: Callable[..., str]
) -> tuple[StoredRun, bool]:
    """Return the run, and whether it is new. Of a run that exists, only the timeout, priority and deadline change."""
    with db.transaction() as connection:
        lock(connection, f"work:{new.work}")
        lock(connection, f"name:{new.name}")
        if found := connection.execute(_FIND, asdict(new)).first():
            if found.work != new.work:
                raise InputError(
                    f"The run {new.name!r} has other rows, options, weights or another model. Choose another --name."
                )
            connection.execute(_UPDATE, {**asdict(new), "run": found.id})
            return StoredRun(*found[:-1]), False
        run = StoredRun(*connection.execute(_INSERT, asdict(new)).one())
        for batch in batches:
            _copy(connection, "jobs (number, line, custom_id, seed, input, request, run_id)", run, batch.jobs)
            chunks = "".join(f"{{{str(numbers)[1:-1]}}}\n" for numbers in batch.chunks)
            _copy(connection, "chunks (numbers, run_id)", run, chunks)
            insert_results(connection, "", [JobResult(run.id, number, 0, outcome) for number, outcome in batch.skipped])
        if repeated := connection.execute(_REPEATED_IDS, {"run": run.id}).all():
            places = "".join(
                f"\n  {name_lines(*lines)} have the custom_id {custom_id}" for custom_id, lines in repeated
            )
            raise InputError(f"Nothing was enqueued. Give each row a custom_id of its own:{places}")
        return run, True


def encode_jobs(rows: Iterable[JobRow]) -> str:
    """COPY's text format. In JSON a tab can only be white space, and there is no newline."""
    lines = (
        "\t".join((f"{number}\t{line}\t{custom_id}\t{seed}", row.replace("\t", " "), request or ""))
        for number, line, custom_id, seed, row, request in rows
    )
    return "".join([f"{line}\n" for line in lines]).replace("\\", "\\\\")


def decode_jobs(encoded: str) -> Iterator[JobRow]:
    for row in encoded.replace("\\\\", "\\").split("\n")[:-1]:
        number, line, custom_id, seed, input_json, request = row.split("\t")
        yield int(number), int(line), custom_id, int(seed), input_json, request or None


def _copy(connection: Connection, target: str, run: StoredRun, lines: str) -> None:
    driver: Any = connection.connection.driver_connection
    with driver.cursor() as cursor, cursor.copy(f"COPY {target} FROM STDIN (NULL '')") as copy:
        copy.write(lines.replace("\n", f"\t{run.id}\n"))
