"""Limits the tickets of a run that has a budget, so that its jobs under way fit well into the rest of the budget.

A job's cost is known only when it ends. Without this limit, a worker could have thousands of requests in flight when
the run reaches its budget, and a provider would bill them all.
"""

import math
from decimal import Decimal
from typing import NamedTuple

from sqlalchemy import Connection, text

from fleet.protocol.jobs import CHUNK_JOBS

# These are the shares of what is left of a budget that may be under way. Short jobs end first, so those under way cost
# more than the average so far. While only a few jobs have ended, they may cost many times as much.
_FIRST_STAKE = Decimal("0.1")
_HIGHEST_STAKE = Decimal("0.5")

# This is one statement, so a job that ends meanwhile counts either as a cost or as under way, and never as neither.
_SPENDING = text("""
    SELECT id, budget, spent.*, under_way.* FROM runs, LATERAL (
        SELECT coalesce(sum(cost), 0) AS cost,
               coalesce(sum(jobs) FILTER (WHERE priced_tokens > 0), 0)::bigint AS priced_jobs,
               coalesce(bool_or(status = 'succeeded' AND jobs > 0), false) AS has_successes
        FROM usage WHERE run_id = runs.id
    ) AS spent, LATERAL (
        SELECT count(*) AS chunks_under_way, coalesce(sum(cardinality(numbers)), 0) AS jobs_under_way
        FROM chunks WHERE run_id = runs.id AND state <> 'pending'
    ) AS under_way WHERE id = ANY(CAST(:runs AS bigint[])) AND budget IS NOT NULL
""")


class _Spending(NamedTuple):
    """What a run has spent. A chunk is under way if it has a ticket or a lease."""

    run_id: int
    budget: Decimal
    cost: Decimal
    priced_jobs: int
    has_successes: bool
    chunks_under_way: int
    jobs_under_way: int


def affordable_tickets(connection: Connection, run_ids: list[int], workers: int) -> dict[int, int]:
    """How many more tickets each of these runs may have. A run that needs no limit is left out."""
    if not run_ids:
        return {}
    limits = {}
    for row in connection.execute(_SPENDING, {"runs": run_ids}):
        spending = _Spending._make(row)
        if spending.cost:
            limits[spending.run_id] = _tickets_within_budget(spending)
        elif not spending.has_successes:  # Nothing shows yet what a job costs.
            limits[spending.run_id] = max(0, workers - spending.chunks_under_way)
    return limits


def _tickets_within_budget(spending: _Spending) -> int:
    """This rounds up to whole chunks, so a run that has any budget left and nothing under way gets a ticket."""
    affordable_jobs = (spending.budget - spending.cost) * spending.priced_jobs / spending.cost
    trusted_jobs = max(Decimal(spending.priced_jobs), _FIRST_STAKE * affordable_jobs)
    room_in_jobs = math.ceil(min(trusted_jobs, _HIGHEST_STAKE * affordable_jobs)) - spending.jobs_under_way
    return max(0, math.ceil(room_in_jobs / CHUNK_JOBS))
