"""The sessions whose blocks this worker's engine holds, and when it lets them go."""

import time

from fleet.protocol.jobs import Job
from fleet.store.database import Database
from fleet.store.sessions import still_open
from worker.backends.supervisor import Supervisor


class Sessions:
    def __init__(self, db: Database, supervisor: Supervisor) -> None:
        self._db, self._supervisor = db, supervisor
        self._deadlines: dict[str, float] = {}

    def note(self, run: str, jobs: list[Job]) -> None:
        """Call it when the jobs have ended."""
        for job in jobs:
            if job.request.idle_s is not None:
                self._deadlines[run] = time.monotonic() + job.request.idle_s

    def sweep(self) -> None:
        if not (deadlines := dict(self._deadlines)):
            return
        alive, now = still_open(self._db, list(deadlines)), time.monotonic()
        for name, deadline in deadlines.items():
            if (name not in alive or now > deadline) and self._deadlines[name] == deadline:
                del self._deadlines[name]
                self._supervisor.backend.release(name)
