"""Keeps this worker on the weights that the fleet has chosen for its model."""

import logging
import time
from collections.abc import Callable

from engine.api import Engine
from engine.errors import EngineError, ModelError
from fleet.errors import InputError
from fleet.store.database import Database
from fleet.store.reloads import Reload, judge, wanted_reload
from worker.ledger import Ledger

log = logging.getLogger(__name__)

_RETRY_S = 30


class Weights:
    def __init__(self, db: Database, model: str, load: Callable[[str | None], Engine]) -> None:
        self._db, self._model, self._load = db, model, load
        self.served = Reload()
        self.trouble: str | None = None
        """Why this worker cannot serve weights that another has accepted."""
        self._failed, self._retry_at = 0, 0.0
        self._started = False

    @property
    def tried(self) -> int:
        return self._failed if self.trouble else self.served.number

    def start_engine(self) -> Engine:
        """The first takes the fleet's weights. A replacement takes its forerunner's, and so needs no Postgres."""
        while not self._started:
            self.served = wanted_reload(self._db, self._model)
            try:
                engine = self._load(self.served.weights)
            except InputError as error:
                if self._refuse(self.served, error):
                    continue
                raise
            self._started = True
            return engine
        return self._load(self.served.weights)

    def tick(self, engine: Engine, ledger: Ledger) -> None:
        if engine.failure or ledger.draining:
            return
        self._confirm(engine)
        wanted = wanted_reload(self._db, self._model)
        if wanted.number == self.served.number and self.served.revision in (None, engine.info.revision):
            self.trouble = None
            ledger.reopen()
        elif wanted.number != self._failed or time.monotonic() >= self._retry_at:
            self.trouble = None
            ledger.wind_down()
            self._change(engine, wanted, ledger)

    def _change(self, engine: Engine, wanted: Reload, ledger: Ledger) -> None:
        weights = wanted.weights or self._model
        log.info("Finishing the running jobs, and then loading %s.", weights)
        try:
            engine.reload(weights)
        except EngineError as error:
            # A crash while the old jobs were finishing, or a stop, is no fault of the checkpoint.
            if ledger.draining or (engine.failure and not isinstance(error, ModelError)):
                return
            if not self._refuse(wanted, error):
                self._give_up(wanted, str(error))
            log.error("Cannot load %s: %s", weights, error)
            return
        self.served = wanted
        log.info("Serving revision %s.", engine.info.revision)
        self._confirm(engine)

    def _confirm(self, engine: Engine) -> None:
        if self.served.number and not self.served.revision:
            self.served = judge(self._db, self._model, self.served.number, revision=engine.info.revision)
        if self.served.revision not in (None, engine.info.revision) and not self.trouble:
            cause = f"{self.served.weights} holds revision {engine.info.revision} here, not {self.served.revision}."
            self._give_up(self.served, cause)

    def _give_up(self, wanted: Reload, cause: str) -> None:
        self.trouble, self._failed, self._retry_at = cause, wanted.number, time.monotonic() + _RETRY_S

    def _refuse(self, wanted: Reload, error: Exception) -> bool:
        """Return whether the checkpoint stands refused. It does not if another worker has loaded it."""
        return bool(wanted.number and judge(self._db, self._model, wanted.number, refusal=str(error)).refusal)
