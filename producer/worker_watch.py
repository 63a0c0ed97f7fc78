"""Checks that some worker serves a run's model, and starts workers or warns if none does."""

import logging
import shlex

from fleet.local.workers import LocalWorkers
from fleet.store.database import Database
from fleet.store.workers import live_workers
from producer.progress import WaitingFor

log = logging.getLogger(__name__)


class WorkerWatch:
    """If the model has no worker, this starts `own_workers`. Without those, it warns once until a worker is back."""

    def __init__(self, db: Database, model: str, own_workers: LocalWorkers | None = None) -> None:
        self._db = db
        self._model = model
        self._own_workers = own_workers
        self._has_warned = False

    def check(self) -> WaitingFor | None:
        """Return what the model's jobs are waiting for, or None if a worker is ready for them."""
        workers = live_workers(self._db)
        serving = [worker for worker in workers if worker.model == self._model]
        if serving:
            self._has_warned = False
            if any(worker.ready for worker in serving):
                return None
            return "model_load"
        if self._own_workers:
            self._own_workers.check()
            self._own_workers.start()
            return "worker_start"
        if not self._has_warned:
            self._warn(other_models={worker.model for worker in workers})
            self._has_warned = True
        return "worker"

    def _warn(self, other_models: set[str]) -> None:
        others = ""
        if other_models:
            others = f" (workers serve {', '.join(sorted(other_models))})"
        log.warning(
            "No worker serves %s%s. The run waits until one does. To start one: fleet up -m %s",
            self._model,
            others,
            shlex.quote(self._model),
        )
