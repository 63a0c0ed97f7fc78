"""The error of a job that asks for too much work, and a time limit for the work that Python does for one job.

Any thread may prepare a job, so no signal can interrupt it. Instead, each loop that a job can make long calls
`check_time`. What counts is the thread's own processor time, so a busy machine refuses nothing that an idle one takes.
"""

import math
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from engine.errors import RequestError


class LimitError(RequestError):
    """A job's template or grammar is past a limit. It may have taken a second to find that out."""


class OverLimitError(Exception):
    """Ends work that has passed a limit. The caller who started the work knows what to tell the user."""


class _Clock(threading.local):
    seconds = math.inf
    deadline = math.inf
    """In the thread's processor time."""
    next_reading = math.inf
    """The earliest `time.monotonic()` at which the deadline can have passed. That clock is quicker to read."""


_clock = _Clock()


class TimeLimit:
    """Within this `with` block, `check_time` raises once the thread has worked for `seconds`. Blocks do not nest."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def __enter__(self) -> None:
        _clock.seconds = self._seconds
        _clock.deadline = time.thread_time() + self._seconds
        _clock.next_reading = time.monotonic() + self._seconds

    def __exit__(self, *_: object) -> None:
        _clock.next_reading = math.inf


def check_time(*_: object) -> None:
    """Raise OverLimitError if this thread is past its time limit."""
    if time.monotonic() < _clock.next_reading:
        return
    seconds_left = _clock.deadline - time.thread_time()
    if seconds_left <= 0:
        raise OverLimitError(f"it takes longer than the limit of {_clock.seconds:g} s")
    _clock.next_reading = time.monotonic() + seconds_left


@contextmanager
def untimed() -> Iterator[None]:
    """Leave some work out of the time limit, because its size is limited in another way."""
    started = time.thread_time()
    try:
        yield
    finally:
        _clock.deadline += time.thread_time() - started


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
