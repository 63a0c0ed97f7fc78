"""Finding the job that kills engines, without failing one that only ran beside it.

A chunk that was in two crashes runs with the engine to itself. If that crashes it is split, down to
single jobs, and a job that then crashes the engine twice has failed. That takes at most six crashes.
"""

_ISOLATED_AT, _POISON_AT = 2, 4
_PARTS = 8


def must_run_alone(crashes: int) -> bool:
    return crashes >= _ISOLATED_AT


def is_poison(earlier_crashes: int, jobs: int) -> bool:
    return jobs == 1 and earlier_crashes + 1 >= _POISON_AT


def after_crash(earlier_crashes: int, numbers: list[int]) -> tuple[list[list[int]], int]:
    """The chunks in which the unfinished jobs go back, and their count of crashes."""
    if not must_run_alone(earlier_crashes) or len(numbers) <= 1:
        return [numbers], earlier_crashes + 1
    return [numbers[part::_PARTS] for part in range(min(_PARTS, len(numbers)))], _ISOLATED_AT
