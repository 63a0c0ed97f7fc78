"""Submits a chunk's jobs to the backend, and keeps a job whose prompt is slow to prepare from holding up the others."""

from collections.abc import Callable
from concurrent.futures import Future, wait

from engine.errors import RequestError
from worker.background import in_background
from worker.leases.chunk import HeldChunk

_SLOW_S = 3.0
"""After this long, the jobs of the chunk that still wait their turn go back to the queue."""
_LIMIT_S = 120.0
"""A job that takes this much longer fails."""
_POLL_S = 0.25
_MOST_SLOW_AT_ONCE = 8


class Preparations:
    """The worker's chunks whose jobs are being rendered and tokenised. Each has a thread of its own for that."""

    def __init__(self) -> None:
        self._slow: set[HeldChunk] = set()

    @property
    def are_many_slow(self) -> bool:
        """Whether the worker should take no more chunks for now, because each slow job takes memory."""
        return len(self._slow) >= _MOST_SLOW_AT_ONCE

    def submit(self, chunk: HeldChunk, on_submitted: Callable[[], None]) -> None:
        """Return once no job of the chunk is being prepared. Call `on_submitted` when at most one slow job is left."""
        submitting = in_background("job preparer", chunk.submit)
        if _ends_within(submitting, _SLOW_S):
            on_submitted()
            return
        chunk.hand_back_unprepared()
        self._slow.add(chunk)
        try:
            on_submitted()
            _wait_for_slow_job(chunk, submitting)
        finally:
            self._slow.remove(chunk)


def _wait_for_slow_job(chunk: HeldChunk, submitting: Future[None]) -> None:
    """A thread cannot be killed, so a job that is given up leaves its thread behind."""
    # Polls are counted instead of the clock, so that the time for which a worker was frozen is not the job's.
    waited_s = 0.0
    while not _ends_within(submitting, _POLL_S):
        if chunk.is_stopping:
            chunk.abandon_preparation()
            return
        if not chunk.backend.reloading:
            waited_s += _POLL_S
        if waited_s >= _LIMIT_S:
            message = (
                f"preparing the prompt took more than {_LIMIT_S:.0f} s; shorten the prompt, or simplify the options"
            )
            chunk.abandon_preparation(RequestError(message, "preparation_timeout"))
            return


def _ends_within(submitting: Future[None], seconds: float) -> bool:
    """Wait for the call to end. If it has raised an exception, raise that."""
    done, _ = wait([submitting], seconds)
    if done:
        submitting.result()
    return bool(done)
