"""Writing results exactly once."""

from sqlalchemy import Connection, text

from fleet.outcomes import Outcome

# The first write wins, and only rows that were inserted count as usage.
_INSERT = text("""
    WITH inserted AS (
        INSERT INTO results
            (run_id, number, status, outcome, prompt_tokens, completion_tokens, cached_tokens, worker)
        SELECT *, :worker FROM unnest(
            CAST(:runs AS bigint[]), CAST(:numbers AS int[]), CAST(:statuses AS text[]),
            string_to_array(:outcomes, chr(10)),
            CAST(:prompt AS bigint[]), CAST(:completion AS bigint[]), CAST(:cached AS bigint[]))
        ON CONFLICT DO NOTHING
        RETURNING run_id, number, status, prompt_tokens, completion_tokens, cached_tokens, worker
    ), outdated AS (
        DELETE FROM snapshots s USING inserted i WHERE (s.run_id, s.number) = (i.run_id, i.number)
    )
    INSERT INTO usage (run_id, worker, day, status, jobs, prompt_tokens, completion_tokens, cached_tokens)
    SELECT run_id, worker, (now() AT TIME ZONE 'UTC')::date, status,
           count(*), sum(prompt_tokens), sum(completion_tokens), sum(cached_tokens)
    FROM inserted GROUP BY run_id, worker, status
    ON CONFLICT (run_id, worker, day, status) DO UPDATE SET
        jobs = usage.jobs + excluded.jobs,
        prompt_tokens = usage.prompt_tokens + excluded.prompt_tokens,
        completion_tokens = usage.completion_tokens + excluded.completion_tokens,
        cached_tokens = usage.cached_tokens + excluded.cached_tokens
""")


def insert_results(connection: Connection, worker: str, results: list[tuple[int, int, Outcome]]) -> None:
    """Each result is (run id, job number, outcome)."""
    if not results:
        return
    runs, numbers, outcomes = zip(*results, strict=True)
    columns = {
        "runs": list(runs),
        "numbers": list(numbers),
        "statuses": [outcome.status for outcome in outcomes],
        "outcomes": "\n".join([outcome.dumps() for outcome in outcomes]),  # psycopg is slow to quote a list of them.
        "prompt": [outcome.usage.prompt_tokens for outcome in outcomes],
        "completion": [outcome.usage.completion_tokens for outcome in outcomes],
        "cached": [outcome.usage.cached_tokens for outcome in outcomes],
    }
    connection.execute(_INSERT, {"worker": worker, **columns})
