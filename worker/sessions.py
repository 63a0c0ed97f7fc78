"""The worker's side of sessions, which are generations in several steps that share one KV cache.

To the rest of the worker, a session is an ordinary run, and each of its steps is an ordinary, urgent job. Only two
things differ, and both are here. A step is sent to the worker that ran the previous one, through that worker's own
queue. The backend keeps the session's KV cache after each step, so the worker must tell it when to free that.
"""

import time

from fleet.protocol.jobs import Job
from fleet.queue.celery_queue import own_queue
from fleet.store.database import Database
from fleet.store.sessions import still_open
from worker.backends.supervisor import Supervisor


class Sessions:
    """The sessions whose KV cache this worker's backend holds."""

    def __init__(self, db: Database, worker_name: str, supervisor: Supervisor) -> None:
        self._db = db
        self._supervisor = supervisor
        self.queue_name = own_queue(worker_name)
        """The Celery queue that only this worker reads, on which the next steps of its sessions arrive."""
        self._idle_deadlines: dict[str, float] = {}  # The keys are the names of the sessions' runs.

    def note_finished_jobs(self, run: str, jobs: list[Job]) -> None:
        """Start a session's idle timeout afresh if the jobs were steps of it. Other jobs are ignored."""
        for job in jobs:
            if job.request.idle_s is not None:
                self._idle_deadlines[run] = time.monotonic() + job.request.idle_s

    def free_unused(self) -> None:
        """Free the KV cache of each session that was closed, cancelled or deleted, or has been idle for too long."""
        deadlines = dict(self._idle_deadlines)
        if not deadlines:
            return
        open_sessions = still_open(self._db, list(deadlines))
        now = time.monotonic()
        for session, deadline in deadlines.items():
            is_in_use = session in open_sessions and now <= deadline
            finished_a_step_meanwhile = self._idle_deadlines[session] != deadline
            if is_in_use or finished_a_step_meanwhile:
                continue
            del self._idle_deadlines[session]
            self._supervisor.backend.release(session)
