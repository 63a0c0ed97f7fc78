"""A client's connection to Postgres and Redis, and the local workers that the client started."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from fleet.connection import Fleet, connect
from fleet.local.workers import LocalWorkers
from fleet.settings import Settings
from fleet.store.database import Database
from fleet.store.runs import StoredRun
from producer.local_models import LocalModels
from producer.progress import ProgressCallback, ProgressReporter, Stage
from producer.worker_watch import WorkerWatch


class ClientConnection:
    """What a `Client` shares with its runs and sessions. Any thread may use it.

    A server is reached, and a local one is started, only when it is first needed.
    """

    def __init__(
        self, settings: Settings, engine_flags: Mapping[str, object] | None, on_progress: ProgressCallback | None
    ) -> None:
        self.on_progress = on_progress
        self.local_models = LocalModels(settings, engine_flags)
        self._settings = settings
        self._engine_flags = engine_flags
        self._lock = threading.RLock()
        self._resources = ExitStack()
        self._fleet: Fleet | None = None
        self._has_redis = False
        self._own_workers: dict[str, LocalWorkers] = {}
        self._users_of_workers = Counter[str]()

    def close(self) -> None:
        """Stop the servers and the workers that this connection started."""
        with self._lock:
            self._resources.close()
            self._fleet = None
            self._has_redis = False

    @property
    def db(self) -> Database:
        """Postgres alone, which is all that reading a run needs."""
        with self._lock:
            if self._fleet is None:
                self._fleet = self._resources.enter_context(connect(self._settings, with_redis=False))
            return self._fleet.db

    @property
    def fleet(self) -> Fleet:
        """Postgres and Redis."""
        with self._lock:
            if self._fleet is None or not self._has_redis:
                with_redis = self._resources.enter_context(connect(self._settings))
                self._fleet = self._fleet or with_redis
                self._has_redis = True
            return self._fleet

    def report(self, stage: Stage, total: int | None) -> ProgressReporter:
        return ProgressReporter(self.on_progress, stage, total)

    def watch_workers(self, model: str, run: StoredRun | None = None) -> WorkerWatch:
        with self._lock:
            return WorkerWatch(self.db, model, self._own_workers.get(model), self.local_models, run)

    @contextmanager
    def starting_workers(self, model: str) -> Iterator[None]:
        """Within this block, a `WorkerWatch` starts workers for `model` if it has none.

        The workers are stopped when the last such block ends. None is started for a fleet that is not local.
        """
        candidates = LocalWorkers(self._settings, model, self._engine_flags, temporary=True)
        if not self.fleet.home:
            candidates.warn_of_unused_flags()
            yield
            return
        with self._lock:
            workers = self._own_workers.setdefault(model, candidates)
            self._users_of_workers[model] += 1
        try:
            yield
            if workers is candidates:
                workers.warn_of_unused_flags()
        finally:
            with self._lock:
                self._users_of_workers[model] -= 1
                if not self._users_of_workers[model]:
                    self._own_workers.pop(model).stop()

    def start_workers_until_closed(self, model: str) -> None:
        with self._lock:
            self._resources.enter_context(self.starting_workers(model))
