"""Writing results exactly once."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import Connection, text

from engine.results import Result
from fleet.protocol.json_text import to_json
from fleet.protocol.results import dump_result, load_result, merge_retry

# The first write wins, and only rows that were inserted count as usage.
_INSERT = text("""
    WITH inserted AS (
        INSERT INTO results
            (run_id, number, round, status, outcome, prompt_tokens, completion_tokens, cached_tokens, worker)
        SELECT *, :worker FROM unnest(
            CAST(:runs AS bigint[]), CAST(:numbers AS int[]), CAST(:rounds AS int[]), CAST(:statuses AS text[]),
            string_to_array(:outcomes, chr(10)),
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

_EARLIER = text("""
    SELECT DISTINCT ON (run_id, number) run_id, number, outcome
    FROM results JOIN unnest(CAST(:runs AS bigint[]), CAST(:numbers AS int[])) AS job (run_id, number)
        USING (run_id, number)
    ORDER BY run_id, number, round DESC
""")

_TALLY = text("""
    INSERT INTO tallies (run_id, worker, kind, label, count, example)
    VALUES (:run, :worker, :kind, :label, :count, :example)
    ON CONFLICT (run_id, worker, kind, label) DO UPDATE SET count = tallies.count + excluded.count
""")

_REPLACED = text("""
    INSERT INTO usage (run_id, worker, day, status, replaced, jobs, prompt_tokens, completion_tokens, cached_tokens)
    VALUES (:run, '', (now() AT TIME ZONE 'UTC')::date, :status, :count, 0, 0, 0, 0)
    ON CONFLICT (run_id, worker, day, status) DO UPDATE SET replaced = usage.replaced + excluded.replaced
""")


class JobResult(NamedTuple):
    run_id: int
    number: int
    round: int
    outcome: Result


def insert_results(connection: Connection, worker: str, endings: list[JobResult]) -> None:
    """A retried job's result holds the choices that it keeps too, but only what it spent counts as usage."""
    if not endings:
        return
    runs, numbers, rounds, spent = zip(*endings, strict=True)
    whole = {(e.run_id, e.number): e.outcome for e in endings}
    if retried := [e for e in endings if e.round]:
        jobs = {"runs": [e.run_id for e in retried], "numbers": [e.number for e in retried]}
        for run_id, number, earlier in connection.execute(_EARLIER, jobs):
            whole[run_id, number] = merge_retry(whole[run_id, number], load_result(earlier))
    columns = {
        "runs": list(runs),
        "numbers": list(numbers),
        "rounds": list(rounds),
        "statuses": [outcome.status for outcome in spent],
        "outcomes": "\n".join([dump_result(outcome) for outcome in whole.values()]),  # psycopg is slow to quote a list.
        "prompt": [outcome.usage.prompt_tokens for outcome in spent],
        "completion": [outcome.usage.completion_tokens for outcome in spent],
        "cached": [outcome.usage.cached_tokens for outcome in spent],
    }
    inserted = connection.execute(_INSERT, {"worker": worker, **columns}).all()
    _tally(connection, worker, [(run_id, whole[run_id, number]) for run_id, number in inserted], 1)


def mark_replaced(connection: Connection, run_id: int, outcomes: list[Result]) -> None:
    """Take results out of the run's counts. Their tokens stay in its usage."""
    for status, count in Counter(outcome.status for outcome in outcomes).items():
        connection.execute(_REPLACED, {"run": run_id, "status": status, "count": count})
    _tally(connection, "", [(run_id, outcome) for outcome in outcomes], -1)


def _tally(connection: Connection, worker: str, outcomes: Iterable[tuple[int, Result]], step: int) -> None:
    counts, examples = Counter[tuple[int, str, str]](), dict[tuple[int, str, str], str]()
    for run_id, outcome in outcomes:
        for choice in outcome.choices:
            counts[run_id, "finish_reason", choice.finish_reason] += step
        if outcome.error:
            counts[key := (run_id, "error", outcome.error.code)] += step
            examples.setdefault(key, to_json(outcome.error.message))
    rows = [
        {"run": key[0], "worker": worker, "kind": key[1], "label": key[2], "count": count, "example": examples.get(key)}
        for key, count in sorted(counts.items())
    ]
    if rows:
        connection.execute(_TALLY, rows)
