"""Whether any worker serves a run, and what to do if none does."""

import shlex

from fleet.command_line.terminal import say
from fleet.local.workers import LocalWorkers
from fleet.store.database import Database
from fleet.store.workers import live_workers


class Supply:
    """Starts `own` workers when the model has none. Without them, it says so once for each such spell."""

    def __init__(self, db: Database, model: str, own: LocalWorkers | None = None) -> None:
        self._db, self._model, self._own = db, model, own
        self._warned = False

    def check(self) -> str:
        """What the run is waiting for, if anything."""
        workers = live_workers(self._db)
        if serving := [worker for worker in workers if worker.model == self._model]:
            self._warned = False
            return "" if any(worker.ready for worker in serving) else "loading the model"
        if self._own:
            self._own.check()
            self._own.start()
            return "starting a worker"
        if not self._warned:
            others = ", ".join(sorted({worker.model for worker in workers}))
            say(
                f"No worker serves {self._model}{f' (workers serve {others})' if others else ''}."
                f" The run waits until one does: fleet up -m {shlex.quote(self._model)}"
            )
            self._warned = True
        return "waiting for a worker"
