"""Retries jobs of a run: in one transaction, it gives them the run's next round, new requests and new chunks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from sqlalchemy import Connection, text

from engine.results import Result, Status
from fleet.errors import InputError
from fleet.protocol.counters import is_empty_answer
from fleet.protocol.jobs import CHUNK_JOBS
from fleet.protocol.json_text import to_json
from fleet.protocol.results import load_result, merge_retry, parse_result
from fleet.store.database import Database, lock
from fleet.store.results import JobResult, insert_results, mark_replaced
from fleet.store.runs import RUN_STATE, StoredRun, unstarted_status
from fleet.store.sessions import NOT_A_SESSION
from fleet.store.workers import LIVE_WORKER

_PAGE_JOBS = 256
_MAX_IDS_SHOWN = 5

_READ_RUN = text(f"""
    SELECT {RUN_STATE} AS state, round + 1 AS next_round,
           (SELECT count(*) FROM workers WHERE model = runs.model AND {LIVE_WORKER}) AS workers
    FROM runs WHERE id = :run AND state <> 'deleted' AND {NOT_A_SESSION}
""")

_DROP_CHUNKS = text("""
    WITH dropped AS (DELETE FROM chunks WHERE run_id = :run RETURNING attempt) SELECT max(attempt) FROM dropped
""")

# In a run that goes on, a job without a result is still in its chunk, and is left alone.
# What a result holds is checked in Python, because Postgres cannot look into JSON that holds \u0000.
_READ_CANDIDATES = text("""
    SELECT number, j.round, custom_id, seed, request, coalesce(outcome, ''), (latest.round = j.round) IS TRUE
    FROM jobs j LEFT JOIN LATERAL (
        SELECT outcome, status, round FROM results r WHERE (r.run_id, r.number) = (j.run_id, j.number)
        ORDER BY round DESC LIMIT 1) AS latest ON true
    WHERE run_id = :run AND request IS NOT NULL AND CASE
        WHEN latest.round IS DISTINCT FROM j.round THEN :is_stopped
        WHEN :by_id THEN custom_id = ANY(:ids)
        WHEN :by_result THEN true
        ELSE status <> 'succeeded' END
    ORDER BY j.number
""")

_READ_KNOWN_IDS = text("SELECT custom_id FROM jobs WHERE run_id = :run AND custom_id = ANY(:ids)")

# The requests travel as the lines of one text, because psycopg is slow to quote a list of texts.
_REWRITE_JOBS = text("""
    UPDATE jobs SET round = :round, seed = new.seed, request = new.request
    FROM unnest(CAST(:numbers AS int[]), CAST(:seeds AS bigint[]), string_to_array(:requests, chr(10)))
        AS new (number, seed, request)
    WHERE run_id = :run AND jobs.number = new.number
""")

_INSERT_CHUNK = text("INSERT INTO chunks (run_id, numbers, round, attempt) VALUES (:run, :numbers, :round, :attempt)")

_REOPEN_RUN = text("""
    UPDATE runs SET state = 'active', finished_at = NULL, round = :round, retry_options = :options,
        deadline_at = coalesce(now() + make_interval(secs => :deadline_s),
                               CASE WHEN deadline_at > now() THEN deadline_at END)
    WHERE id = :run AND state <> 'deleted' RETURNING id
""")


@dataclass(frozen=True, slots=True)
class RetryFilter:
    """Which finished jobs a retry considers. With no field, it considers those that did not succeed."""

    ids: tuple[str, ...] | None = None
    """The jobs with these custom ids. If they are given, the other fields are not looked at."""
    finish_reasons: tuple[str, ...] = ()
    """The jobs with a choice that ended for one of these reasons."""
    empty: bool = False
    """Also the jobs with an empty answer."""
    truncated: bool = False
    """Also the jobs whose prompts were cut."""

    @property
    def selects_by_result(self) -> bool:
        return self.ids is None and (bool(self.finish_reasons) or self.empty or self.truncated)


@dataclass(frozen=True, slots=True)
class Candidate:
    """A job that a retry may redo, with its stored request and its latest result."""

    number: int
    custom_id_json: str
    seed: int
    request_json: str
    result: Result


Redo = Callable[[Candidate, int], tuple[int, str] | None]
"""Returns a job's seed and request for the round with the given number, or None to leave the job as it is."""


class _CandidateRow(NamedTuple):
    """A row of `_READ_CANDIDATES`."""

    number: int
    round: int
    custom_id_json: str
    seed: int
    request_json: str
    result_json: str
    """The latest result of any round. It is empty if there is none."""
    has_result: bool
    """Whether that result belongs to the job's current round."""


class _RetriedJob(NamedTuple):
    number: int
    seed: int
    request_json: str


def open_round(
    db: Database, run: StoredRun, retry_filter: RetryFilter, redo: Redo, options: str, deadline_s: float | None
) -> int:
    """Queue jobs again, and return how many. If there are none, nothing changes.

    `options` is the JSON of the options that the retry overrides. A cancelled or an expired run must have no job that
    is still running.
    """
    with db.transaction() as connection:
        lock(connection, f"retry:{run.id}")
        new_round = _NewRound(connection, run)
        if new_round.run_is_stopped:
            new_round.drop_old_chunks()
        count = 0
        for page in _read_candidates(connection, run, retry_filter, new_round.run_is_stopped):
            count += new_round.add_page(page, redo)
        if count == 0 or not new_round.reopen_run(options, deadline_s):
            connection.rollback()
        return count


class _NewRound:
    """Writes a run's next round, a page of candidates at a time."""

    def __init__(self, connection: Connection, run: StoredRun) -> None:
        found = connection.execute(_READ_RUN, {"run": run.id}).first()
        if found is None:
            raise InputError(
                f"The run {run.name} cannot be retried, because it is a session or has been deleted."
                " `producer status` lists the runs that can be.",
                code="run_not_retryable",
            )
        self._connection = connection
        self._run = run
        self._number: int = found.next_round
        self._workers: int = max(1, found.workers)
        self._unstarted_status = unstarted_status(found.state)
        # The new chunks count on from the highest attempt so far, so that a stream's reader takes their text as newer.
        self._attempt = 1

    @property
    def run_is_stopped(self) -> bool:
        """Whether the run was cancelled or has expired."""
        return self._unstarted_status != "queued"

    def drop_old_chunks(self) -> None:
        highest_attempt = self._connection.scalar(_DROP_CHUNKS, {"run": self._run.id})
        self._attempt = max(self._attempt, highest_attempt or 0)

    def add_page(self, rows: list[_CandidateRow], redo: Redo) -> int:
        """Queue those of the candidates that `redo` wants, and return how many."""
        retried: list[_RetriedJob] = []
        replaced_results: list[Result] = []
        status_results: list[JobResult] = []
        highest_attempt = 0
        for row in rows:
            candidate = _to_candidate(row, self._unstarted_status)
            highest_attempt = max(highest_attempt, candidate.result.attempt)
            seed_and_request = redo(candidate, self._number)
            if seed_and_request is not None:
                seed, request_json = seed_and_request
                retried.append(_RetriedJob(row.number, seed, request_json))
                if row.has_result:
                    replaced_results.append(candidate.result)
            elif not row.has_result:
                # This job takes its status from the run, which will be active again. So it needs a result of its own.
                result = Result(status=self._unstarted_status)
                status_results.append(JobResult(self._run.id, row.number, row.round, result))
        insert_results(self._connection, "", status_results)
        mark_replaced(self._connection, self._run.id, replaced_results)
        if retried:
            self._attempt = max(self._attempt, highest_attempt)
            self._rewrite_jobs(retried)
            self._insert_chunks([job.number for job in retried])
        return len(retried)

    def reopen_run(self, options: str, deadline_s: float | None) -> bool:
        """Make the run active in this round. Return False if it has been deleted meanwhile."""
        parameters = {"run": self._run.id, "round": self._number, "options": options, "deadline_s": deadline_s}
        return self._connection.execute(_REOPEN_RUN, parameters).first() is not None

    def _rewrite_jobs(self, jobs: list[_RetriedJob]) -> None:
        parameters = {
            "run": self._run.id,
            "round": self._number,
            "numbers": [job.number for job in jobs],
            "seeds": [job.seed for job in jobs],
            "requests": "\n".join([job.request_json for job in jobs]),
        }
        self._connection.execute(_REWRITE_JOBS, parameters)

    def _insert_chunks(self, numbers: list[int]) -> None:
        """Cut the jobs into chunks that are small enough for every worker to get one."""
        size = min(CHUNK_JOBS, math.ceil(len(numbers) / self._workers))
        common = {"run": self._run.id, "round": self._number, "attempt": self._attempt}
        chunks = [{**common, "numbers": numbers[start : start + size]} for start in range(0, len(numbers), size)]
        self._connection.execute(_INSERT_CHUNK, chunks)


def _to_candidate(row: _CandidateRow, status: Status) -> Candidate:
    """A job without a result in its current round gets `status`, and keeps the text of any earlier round."""
    if not row.result_json:
        result = Result(status=status)
    elif row.has_result:
        result = load_result(row.result_json)
    else:
        result = merge_retry(Result(status=status), load_result(row.result_json))
    return Candidate(row.number, row.custom_id_json, row.seed, row.request_json, result)


def _read_candidates(
    connection: Connection, run: StoredRun, retry_filter: RetryFilter, run_is_stopped: bool
) -> Iterator[list[_CandidateRow]]:
    """Yield pages of the jobs that pass the filter. In a stopped run, every job without a result passes."""
    ids_json = [to_json(custom_id) for custom_id in retry_filter.ids or ()]
    _require_known_ids(connection, run, ids_json)
    parameters = {
        "run": run.id,
        "is_stopped": run_is_stopped,
        "by_id": retry_filter.ids is not None,
        "ids": ids_json,
        "by_result": retry_filter.selects_by_result,
    }
    with connection.execute(_READ_CANDIDATES.execution_options(yield_per=_PAGE_JOBS), parameters) as found:
        rows: Iterator[_CandidateRow] = map(_CandidateRow._make, found)
        if retry_filter.selects_by_result:
            rows = (row for row in rows if not row.has_result or _has_selected_result(row, retry_filter))
        while page := list(islice(rows, _PAGE_JOBS)):
            yield page


def _has_selected_result(row: _CandidateRow, retry_filter: RetryFilter) -> bool:
    result = parse_result(row.result_json)
    if retry_filter.truncated and result.get("truncated_tokens"):
        return True
    for choice in result["choices"]:
        if choice["finish_reason"] in retry_filter.finish_reasons:
            return True
        if retry_filter.empty and is_empty_answer(choice["text"], choice["finish_reason"]):
            return True
    return False


def _require_known_ids(connection: Connection, run: StoredRun, ids_json: list[str]) -> None:
    known = connection.scalars(_READ_KNOWN_IDS, {"run": run.id, "ids": ids_json})
    unknown = sorted(set(ids_json) - set(known))
    if unknown:
        shown = ", ".join(unknown[:_MAX_IDS_SHOWN])
        raise InputError(
            f"Nothing was retried. The run {run.name} has no job {shown}. `producer show` lists its jobs.",
            code="job_not_found",
        )
