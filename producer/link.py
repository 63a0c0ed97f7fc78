"""A client's hold on the servers, and on the workers that it started."""

from contextlib import ExitStack

from fleet.connection import Fleet, connect
from fleet.local.workers import LocalWorkers
from fleet.settings import Settings
from fleet.store.database import Database
from producer.supply import Supply


class Link:
    """A server is reached, and a local one started, only when it is first needed."""

    def __init__(self) -> None:
        self._settings = Settings.from_environment()
        self._stack = ExitStack()
        self._fleet: Fleet | None = None
        self._has_redis = False
        self._own: dict[str, LocalWorkers] = {}

    def close(self) -> None:
        self._stack.close()
        self._fleet, self._has_redis, self._own = None, False, {}

    @property
    def db(self) -> Database:
        self._fleet = self._fleet or self._stack.enter_context(connect(self._settings, with_redis=False))
        return self._fleet.db

    @property
    def fleet(self) -> Fleet:
        """With Redis."""
        if not (self._fleet and self._has_redis):
            both = self._stack.enter_context(connect(self._settings))
            self._fleet, self._has_redis = self._fleet or both, True
        return self._fleet

    def provide(self, model: str) -> bool:
        """From now on, start workers whenever the model has none. That is done only beside the local servers."""
        if (home := self.fleet.home) and model not in self._own:
            self._own[model] = LocalWorkers(home, model, temporary=True)
            self._stack.callback(self._own[model].stop)
        return model in self._own

    def stop_workers(self) -> None:
        for workers in self._own.values():
            workers.stop()

    def supply(self, model: str) -> Supply:
        return Supply(self.db, model, self._own.get(model))
