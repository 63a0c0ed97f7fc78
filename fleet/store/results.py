"""Storing each job's result exactly once, together with the sums that reports read."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import Connection, text

from engine.results import Result
from fleet.protocol.counters import ERROR, CounterName, outcome_counters, review_counters
from fleet.protocol.json_text import to_json
from fleet.protocol.results import dump_result, load_result, merge_retry

NO_WORKER = ""
"""The worker that is stored with a result that no worker made, such as that of a job cancelled in the queue."""

CounterKey = tuple[int, CounterName]
"""A run's id, and one of its counters."""

# The primary key lets the first write of a job's result win. Only the rows that were really inserted count as usage,
# so a repeated write changes nothing. A job with a result has no more use for its snapshot.
# The results' JSON comes as one text with a line for each, because psycopg is slow to quote a list of texts.
_INSERT_RESULTS = text("""
    WITH inserted AS (
        INSERT INTO results
            (run_id, number, round, status, outcome, prompt_tokens, completion_tokens, cached_tokens, worker)
        SELECT *, :worker FROM unnest(
            CAST(:runs AS bigint[]), CAST(:numbers AS int[]), CAST(:rounds AS int[]), CAST(:statuses AS text[]),
            string_to_array(:json_lines, chr(10)),
            CAST(:prompt AS bigint[]), CAST(:completion AS bigint[]), CAST(:cached AS bigint[]))
        ON CONFLICT DO NOTHING
        RETURNING run_id, number, status, prompt_tokens, completion_tokens, cached_tokens, worker
    ), outdated AS (
        DELETE FROM snapshots s USING inserted i WHERE (s.run_id, s.number) = (i.run_id, i.number)
    ), counted AS (
        INSERT INTO usage (run_id, worker, day, status, jobs, prompt_tokens, completion_tokens, cached_tokens)
        SELECT run_id, worker, (now() AT TIME ZONE 'UTC')::date, status,
               count(*), sum(prompt_tokens), sum(completion_tokens), sum(cached_tokens)
        FROM inserted GROUP BY run_id, worker, status
        ON CONFLICT (run_id, worker, day, status) DO UPDATE SET
            jobs = usage.jobs + excluded.jobs,
            prompt_tokens = usage.prompt_tokens + excluded.prompt_tokens,
            completion_tokens = usage.completion_tokens + excluded.completion_tokens,
            cached_tokens = usage.cached_tokens + excluded.cached_tokens
    )
    SELECT run_id, number FROM inserted
""")

_LATEST_RESULTS = text("""
    SELECT DISTINCT ON (run_id, number) run_id, number, outcome
    FROM results JOIN unnest(CAST(:runs AS bigint[]), CAST(:numbers AS int[])) AS job (run_id, number)
        USING (run_id, number)
    ORDER BY run_id, number, round DESC
""")

# A counter of an error code keeps the first message as its example.
_ADD_TO_COUNTER = text("""
    INSERT INTO tallies (run_id, worker, kind, label, count, example)
    VALUES (:run, :worker, :kind, :label, :count, :example)
    ON CONFLICT (run_id, worker, kind, label) DO UPDATE SET count = tallies.count + excluded.count
""")

# Progress subtracts `replaced` from `jobs`. The tokens stay in the usage, since they were spent.
_COUNT_AS_REPLACED = text("""
    INSERT INTO usage (run_id, worker, day, status, replaced, jobs, prompt_tokens, completion_tokens, cached_tokens)
    VALUES (:run, '', (now() AT TIME ZONE 'UTC')::date, :status, :count, 0, 0, 0, 0)
    ON CONFLICT (run_id, worker, day, status) DO UPDATE SET replaced = usage.replaced + excluded.replaced
""")


class JobResult(NamedTuple):
    """A result, with the job and the retry round that it belongs to."""

    run_id: int
    number: int
    round: int
    result: Result


def insert_results(connection: Connection, worker: str, jobs: list[JobResult]) -> None:
    """Store the results of those jobs that have none in their round yet.

    A retried job's stored result also holds the earlier choices that it keeps, but its usage counts only the new ones.
    """
    if not jobs:
        return
    merged = _merge_with_earlier_rounds(connection, jobs)
    parameters = {
        "worker": worker,
        "runs": [job.run_id for job in jobs],
        "numbers": [job.number for job in jobs],
        "rounds": [job.round for job in jobs],
        "statuses": [job.result.status for job in jobs],
        "json_lines": "\n".join([dump_result(result) for result in merged.values()]),
        "prompt": [job.result.usage.prompt_tokens for job in jobs],
        "completion": [job.result.usage.completion_tokens for job in jobs],
        "cached": [job.result.usage.cached_tokens for job in jobs],
    }
    inserted = connection.execute(_INSERT_RESULTS, parameters).all()
    new_results = [(run_id, merged[run_id, number]) for run_id, number in inserted]
    _update_counters(connection, worker, new_results, change=1)


def mark_replaced(connection: Connection, run_id: int, results: list[Result]) -> None:
    """Take results that a retry replaces out of the run's counts. Their tokens stay in its usage."""
    for status, count in Counter(result.status for result in results).items():
        connection.execute(_COUNT_AS_REPLACED, {"run": run_id, "status": status, "count": count})
    _update_counters(connection, NO_WORKER, [(run_id, result) for result in results], change=-1)


def add_to_counters(
    connection: Connection, worker: str, changes: Counter[CounterKey], examples: dict[CounterKey, str]
) -> None:
    """Add to the worker's own rows of these counters."""
    rows = []
    for key, count in sorted(changes.items()):  # A fixed order of row locks cannot deadlock.
        run_id, (kind, label) = key
        example = examples.get(key)
        rows.append({"run": run_id, "worker": worker, "kind": kind, "label": label, "count": count, "example": example})
    if rows:
        connection.execute(_ADD_TO_COUNTER, rows)


def _merge_with_earlier_rounds(connection: Connection, jobs: list[JobResult]) -> dict[tuple[int, int], Result]:
    """The results to store, by run id and job number, in the order of `jobs`."""
    merged = {(job.run_id, job.number): job.result for job in jobs}
    retried = [job for job in jobs if job.round > 0]
    if retried:
        parameters = {"runs": [job.run_id for job in retried], "numbers": [job.number for job in retried]}
        for run_id, number, earlier_json in connection.execute(_LATEST_RESULTS, parameters):
            merged[run_id, number] = merge_retry(merged[run_id, number], load_result(earlier_json))
    return merged


def _update_counters(connection: Connection, worker: str, results: Iterable[tuple[int, Result]], change: int) -> None:
    """Add `change` to each counter that a result counts towards. Each result comes with its run's id."""
    changes: Counter[CounterKey] = Counter()
    examples: dict[CounterKey, str] = {}
    for run_id, result in results:
        for name in outcome_counters(result) + review_counters(result):
            changes[run_id, name] += change
        if result.error:
            examples.setdefault((run_id, (ERROR, result.error.code)), to_json(result.error.message))
    add_to_counters(connection, worker, changes, examples)
