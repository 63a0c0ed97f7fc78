"""The error of a job that asks for too much work, and a time limit for the work that Python does for one job.

Any thread may prepare a job, so no signal can interrupt it. Instead, each loop that a job can make long calls
`check_time`. What counts is the thread's own processor time, so a busy machine refuses nothing that an idle one takes.

The longest step between two checks does not count. It may hold a pause that is not the job's doing but is charged to
its thread, such as a garbage collection of a large heap, or a burst of page faults.
"""

import math
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from engine.errors import RequestError

_SECONDS_BETWEEN_READINGS = 0.01


class LimitError(RequestError):
    """A job's template or grammar is past a limit. It may have taken a second to find that out."""


class OverLimitError(Exception):
    """Ends work that has passed a limit. The caller who started the work knows what to tell the user."""


class _Clock(threading.local):
    limit = math.inf
    seconds = 0.0
    """The processor time that has been used up to the last reading."""
    longest_step = 0.0
    """The most of it that passed between two readings."""
    last_reading = 0.0
    """In the thread's processor time."""
    next_reading = math.inf
    """In `time.monotonic()`, which is quicker to read. It is infinite while no limit applies."""


_clock = _Clock()


class TimeLimit:
    """Within this `with` block, `check_time` raises once the thread has worked for `seconds`. Blocks do not nest."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def __enter__(self) -> None:
        _clock.limit = self._seconds
        _clock.seconds = _clock.longest_step = 0.0
        _clock.last_reading = time.thread_time()
        _clock.next_reading = time.monotonic() + _SECONDS_BETWEEN_READINGS

    def __exit__(self, *_: object) -> None:
        _clock.next_reading = math.inf


def check_time(*_: object) -> None:
    """Raise OverLimitError if this thread is past its time limit."""
    if time.monotonic() < _clock.next_reading:
        return
    reading = time.thread_time()
    step = reading - _clock.last_reading
    _clock.last_reading = reading
    _clock.seconds += step
    _clock.longest_step = max(_clock.longest_step, step)
    if _clock.seconds - _clock.longest_step > _clock.limit:
        raise OverLimitError(f"it takes longer than the limit of {_clock.limit:g} s")
    _clock.next_reading = time.monotonic() + _SECONDS_BETWEEN_READINGS


@contextmanager
def untimed() -> Iterator[None]:
    """Leave some work out of the time limit, because it is done only once, or its size is limited in another way."""
    next_reading = _clock.next_reading
    if next_reading == math.inf:
        yield
        return
    _clock.next_reading = math.inf
    started = time.thread_time()
    try:
        yield
    finally:
        _clock.last_reading += time.thread_time() - started
        _clock.next_reading = next_reading


@contextmanager
def checking_at_each_call() -> Iterator[None]:
    """Apply the time limit to another library's Python code, which this makes several times slower."""
    if sys.getprofile() is not None:
        yield
        return
    try:
        sys.setprofile(check_time)
        yield
    finally:
        sys.setprofile(None)
