"""Poison-job isolation: finding the job that crashes engines, without failing the jobs that only ran beside it.

Each chunk carries a count of the crashes that it was in. After two, it runs with the engine to itself. If it crashes
the engine then, it is split, and each part runs alone too, down to single jobs. A single job that crashes the engine
twice while it runs alone is the poison job, and fails. For a full chunk, all this takes at most six crashes.
"""

from typing import NamedTuple

_CRASHES_TO_RUN_ALONE = 2
_CRASHES_TO_FAIL = 4
_MAX_PARTS = 8


class Requeue(NamedTuple):
    """How a chunk's unfinished jobs go back to the queue."""

    chunks: list[list[int]]
    """The job numbers of each new chunk."""
    crashes: int
    """The count of crashes that each of those chunks starts with."""


def must_run_alone(crashes: int) -> bool:
    """Whether a chunk that was in so many crashes must have the engine to itself."""
    return crashes >= _CRASHES_TO_RUN_ALONE


def is_poison(earlier_crashes: int, job_count: int) -> bool:
    """Whether a chunk that has just been in one more crash is a single job that must fail."""
    return job_count == 1 and earlier_crashes + 1 >= _CRASHES_TO_FAIL


def requeue_after_crash(earlier_crashes: int, job_numbers: list[int]) -> Requeue:
    """Count the crash against the chunk, or split the chunk if it had the engine to itself."""
    if not must_run_alone(earlier_crashes) or len(job_numbers) <= 1:
        return Requeue([job_numbers], earlier_crashes + 1)
    part_count = min(_MAX_PARTS, len(job_numbers))
    parts = [job_numbers[first::_MAX_PARTS] for first in range(part_count)]
    return Requeue(parts, _CRASHES_TO_RUN_ALONE)
