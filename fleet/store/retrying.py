"""Opening a new round of a run, in one transaction."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from sqlalchemy import Connection, text

from engine.results import Result, Status
from fleet.errors import InputError
from fleet.protocol.jobs import CHUNK_JOBS
from fleet.protocol.json_text import to_json
from fleet.protocol.results import load_result, merge_retry
from fleet.store.database import Database, lock
from fleet.store.results import JobResult, insert_results, mark_replaced
from fleet.store.runs import RUN_STATE, StoredRun, unstarted_status
from fleet.store.workers import LIVE_WORKER

_PAGE_JOBS = 256

_RUN = text(f"""
    SELECT {RUN_STATE}, round + 1, (SELECT count(*) FROM workers WHERE model = runs.model AND {LIVE_WORKER})
    FROM runs WHERE id = :run AND state <> 'deleted' AND session IS NULL
""")

_DROP_CHUNKS = text("""
    WITH dropped AS (DELETE FROM chunks WHERE run_id = :run RETURNING attempt) SELECT max(attempt) FROM dropped
""")

# A quick sieve. In a run that goes on, a job without a result is still in its chunk, and is left alone.
_CANDIDATES = text("""
    SELECT number, j.round, custom_id, seed, request, outcome, latest.round = j.round AS has_result
    FROM jobs j LEFT JOIN LATERAL (
        SELECT outcome, status, round FROM results r WHERE (r.run_id, r.number) = (j.run_id, j.number)
        ORDER BY round DESC LIMIT 1) AS latest ON true
    WHERE run_id = :run AND request IS NOT NULL AND CASE
        WHEN latest.round IS DISTINCT FROM j.round THEN :stopped
        WHEN :named THEN custom_id = ANY(:ids)
        WHEN :by_reason THEN outcome LIKE ANY(:patterns)
        ELSE status <> 'succeeded' END
    ORDER BY j.number
""")

_KNOWN_IDS = text("SELECT custom_id FROM jobs WHERE run_id = :run AND custom_id = ANY(:ids)")

_REWRITE = text("""
    UPDATE jobs SET round = :round, seed = new.seed, request = new.request
    FROM unnest(CAST(:numbers AS int[]), CAST(:seeds AS bigint[]), string_to_array(:requests, chr(10)))
        AS new (number, seed, request)
    WHERE run_id = :run AND jobs.number = new.number
""")

_NEW_CHUNK = text("INSERT INTO chunks (run_id, numbers, round, attempt) VALUES (:run, :numbers, :round, :attempt)")

_REOPEN = text("""
    UPDATE runs SET state = 'active', finished_at = NULL, round = :round, retry_options = :options,
        deadline_at = coalesce(now() + make_interval(secs => :deadline_s),
                               CASE WHEN deadline_at > now() THEN deadline_at END)
    WHERE id = :run AND state <> 'deleted' RETURNING id
""")


@dataclass(frozen=True, slots=True)
class RetryFilter:
    """Jobs with these ids, or else with a choice that ended for one of these reasons, or else that did not succeed."""

    ids: tuple[str, ...] | None = None
    finish_reasons: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Candidate:
    number: int
    custom_id_json: str
    seed: int
    request: str
    outcome: Result


Redo = Callable[[Candidate, int], tuple[int, str] | None]
"""Gives a job's seed and request for the round with this number, or None to leave the job as it is."""


def open_round(
    db: Database, run: StoredRun, sieve: RetryFilter, redo: Redo, options: str, deadline_s: float | None
) -> int:
    """Return how many jobs are queued again. A stopped run must have no running job."""
    with db.transaction() as connection:
        lock(connection, f"retry:{run.id}")
        if not (row := connection.execute(_RUN, {"run": run.id}).first()):
            raise InputError(f"{run.name} cannot be retried: it is a session, or has been deleted.")
        status, round_number, workers = unstarted_status(row[0]), row[1], row[2]
        attempt = (connection.scalar(_DROP_CHUNKS, {"run": run.id}) or 0) if status != "queued" else 0
        count = 0
        for rows in _pages(connection, run, sieve, status != "queued"):
            jobs = [_candidate(r, status) for r in rows]
            plans = [redo(job, round_number) for job in jobs]
            # The run will be active again, so jobs that took their status from it get a result of their own.
            left = [r for r, plan in zip(rows, plans, strict=True) if not (plan or r.has_result)]
            insert_results(connection, "", [JobResult(run.id, r.number, r.round, Result(status=status)) for r in left])
            replaced = [job.outcome for r, job, plan in zip(rows, jobs, plans, strict=True) if plan and r.has_result]
            mark_replaced(connection, run.id, replaced)
            if redone := {job.number: plan for job, plan in zip(jobs, plans, strict=True) if plan}:
                attempt = max(1, attempt, *(job.outcome.attempt for job in jobs))
                _queue(connection, {"run": run.id, "round": round_number, "attempt": attempt}, redone, workers)
                count += len(redone)
        changes = {"run": run.id, "round": round_number, "options": options, "deadline_s": deadline_s}
        if not (count and connection.execute(_REOPEN, changes).first()):
            connection.rollback()
        return count


def _candidate(row: Any, status: Status) -> Candidate:
    outcome = load_result(row.outcome) if row.outcome else Result(status=status)
    outcome = outcome if row.has_result else merge_retry(Result(status=status), outcome)
    return Candidate(row.number, row.custom_id, row.seed, row.request, outcome)


def _pages(connection: Connection, run: StoredRun, sieve: RetryFilter, stopped: bool) -> Iterator[list[Any]]:
    ids = [to_json(custom_id) for custom_id in sieve.ids or ()]
    if unknown := set(ids) - set(connection.scalars(_KNOWN_IDS, {"run": run.id, "ids": ids})):
        raise InputError(f"Nothing was retried. The run {run.name} has no job {', '.join(sorted(unknown)[:5])}.")
    patterns = [f'%"finish_reason":"{reason}"%' for reason in sieve.finish_reasons]
    filters = {"named": sieve.ids is not None, "ids": ids, "by_reason": bool(patterns), "patterns": patterns}
    query = _CANDIDATES.execution_options(yield_per=_PAGE_JOBS)
    with connection.execute(query, {"run": run.id, "stopped": stopped, **filters}) as found:
        rows = iter(found)
        yield from iter(lambda: list(islice(rows, _PAGE_JOBS)), [])


def _queue(connection: Connection, keys: dict[str, int], redone: dict[int, tuple[int, str]], workers: int) -> None:
    numbers, (seeds, requests) = list(redone), zip(*redone.values(), strict=True)
    connection.execute(_REWRITE, {**keys, "numbers": numbers, "seeds": list(seeds), "requests": "\n".join(requests)})
    size = min(CHUNK_JOBS, -(-len(numbers) // max(1, workers)))
    connection.execute(_NEW_CHUNK, [{**keys, "numbers": numbers[i : i + size]} for i in range(0, len(numbers), size)])
