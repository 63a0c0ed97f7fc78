"""Keeps this worker on the weights that the fleet has chosen for its model."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from engine.errors import EngineError, ModelError
from fleet.errors import InputError
from fleet.store.database import Database
from fleet.store.reloads import Reload, judge, wanted_reload
from fleet.store.workers import live_workers
from worker.backends.base import Backend
from worker.leases.manager import LeaseManager

log = logging.getLogger(__name__)

_RETRY_S = 30


class Reloader:
    def __init__(self, db: Database, model: str, load: Callable[[str | None], Backend]) -> None:
        self._db, self._model, self._load = db, model, load
        self.trouble: str | None = None
        """Why this worker cannot serve the wanted weights."""
        self._served: Reload | None = None
        self._failed = self._crashed = -1
        self._retry_at = 0.0

    @property
    def tried(self) -> int:
        return self._failed if self.trouble or not self._served else self._served.number

    def start_backend(self) -> Backend:
        """The first takes the fleet's weights. A replacement takes its forerunner's, and so needs no Postgres."""
        if served := self._served:
            backend = self._load(served.weights)
            if cause := _mismatch(served, backend):
                backend.close()
                raise InputError(cause)
            return backend
        self._served, proven = (wanted_reload(self._db, self._model, on_trial) for on_trial in (True, False))
        if self._served != proven:
            with suppress(InputError):  # `tick` tries them again, once it is clear that the fault is theirs.
                return self._load(self._served.weights)
        self._served = proven
        return self._load(proven.weights)

    def tick(self, backend: Backend, lease_manager: LeaseManager) -> None:
        if backend.failure or lease_manager.draining or not self._served:
            return
        if self._served.on_trial:
            self._served = judge(self._db, self._model, self._served.number, revision=backend.info.revision)
        wanted = wanted_reload(self._db, self._model)
        if wanted.number == self._served.number and not _mismatch(wanted, backend):
            self.trouble = None
            lease_manager.reopen()
            return
        lease_manager.wind_down()
        if wanted.number == self._failed and time.monotonic() < self._retry_at:
            if wanted.on_trial and self._all_have_failed(wanted):
                judge(self._db, self._model, wanted.number, refusal=self.trouble)
            return
        self.trouble = None
        if (cause := self._change(backend, wanted)) and not lease_manager.draining:
            log.error("Cannot take the new weights. %s", cause)
            self.trouble, self._failed, self._retry_at = cause, wanted.number, time.monotonic() + _RETRY_S

    def _change(self, backend: Backend, wanted: Reload) -> str | None:
        """Return why the weights cannot be served, if that is known."""
        weights = wanted.weights or self._model
        log.info("Finishing the running jobs, and then loading %s.", weights)
        try:
            backend.reload(weights)
        except EngineError as error:
            # The first crash may have been the doing of a job that was finishing.
            is_certain, self._crashed = isinstance(error, ModelError) or self._crashed == wanted.number, wanted.number
            return str(error) if is_certain else None
        self._served = wanted
        log.info("Loaded revision %s.", backend.info.revision)
        return _mismatch(wanted, backend)

    def _all_have_failed(self, wanted: Reload) -> bool:
        """One worker's failure may be only its own machine's."""
        workers = live_workers(self._db, self._model)
        return bool(workers) and all((each.state, each.tried) == ("unfit", wanted.number) for each in workers)


def _mismatch(reload: Reload, backend: Backend) -> str | None:
    if reload.revision in (None, backend.info.revision):
        return None
    return f"{reload.weights} holds revision {backend.info.revision} here, not {reload.revision}."
