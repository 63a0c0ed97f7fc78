"""A client's hold on the servers, and on the workers that it started."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from fleet.connection import Fleet, connect
from fleet.local.workers import LocalWorkers
from fleet.settings import Settings
from fleet.store.database import Database
from producer.supply import Supply


class Link:
    """A server is reached, and a local one started, only when it is first needed."""

    def __init__(self, settings: Settings, engine_flags: Mapping[str, object] | None) -> None:
        self._settings = settings
        self._engine_flags = engine_flags
        self._stack = ExitStack()
        self._fleet: Fleet | None = None
        self._has_redis = False
        self._own: dict[str, LocalWorkers] = {}

    def close(self) -> None:
        self._stack.close()
        self._fleet, self._has_redis = None, False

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

    @contextmanager
    def providing(self, model: str) -> Iterator[None]:
        """Within this, start workers whenever the model has none. That is done only beside the local servers."""
        workers = LocalWorkers(self._settings, model, self._engine_flags, temporary=True)
        if not self.fleet.home:
            workers.warn_of_unused_flags()
        if not self.fleet.home or model in self._own:
            yield
            return
        self._own[model] = workers
        try:
            yield
            workers.warn_of_unused_flags()
        finally:
            self._own.pop(model).stop()

    def keep_providing(self, model: str) -> None:
        self._stack.enter_context(self.providing(model))

    def supply(self, model: str) -> Supply:
        return Supply(self.db, model, self._own.get(model))
