"""Moves a worker's jobs to other workers while its server is down, and keeps it from taking more until that is back.

Without another worker that is ready, the jobs stay where they are, and go on as soon as the server does.
"""

import logging
import time
from collections.abc import Callable
from functools import partial

from engine.errors import RequestError
from engine.results import Delta
from fleet.store.database import Database
from fleet.store.workers import Worker, live_workers
from worker.backends.base import Backend, Event
from worker.backends.supervisor import TEST_CHAT, TEST_CHAT_OPTIONS
from worker.leases.manager import LeaseManager

log = logging.getLogger(__name__)

PATIENCE_S = 10


class _Probe:
    """A job of the worker's own. It ends when the server can serve, and until then it keeps the trouble in view."""

    def __init__(self, backend: Backend, now: float) -> None:
        self.started_at = now
        self.has_ended = False
        start = partial(backend.start, options=TEST_CHAT_OPTIONS, listener=self._note_event, urgent=True)
        try:
            start(TEST_CHAT)
        except RequestError:  # The model has no chat template.
            start("Hello")

    def _note_event(self, event: Event) -> None:
        if not isinstance(event, Delta):
            self.has_ended = True


class OutageRelief:
    """Trouble with a few rows is no outage, so the jobs leave only if a probe gets no answer either."""

    def __init__(
        self, db: Database, worker: Worker, lease_manager: LeaseManager, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._db = db
        self._worker = worker
        self._lease_manager = lease_manager
        self._clock = clock
        self._probe: _Probe | None = None
        self._output_tokens = 0
        self._last_output_at = clock()
        self._has_stepped_aside = False

    def tick(self, backend: Backend) -> None:
        """Call this once a second."""
        now = self._clock()
        has_new_output = backend.load.output_tokens != self._output_tokens
        self._output_tokens = backend.load.output_tokens
        if has_new_output:
            self._last_output_at = now
        if has_new_output or not backend.trouble or backend.failure or not self._is_another_worker_ready():
            self._has_stepped_aside = False
            return

        probe = self._probe
        if probe is None or probe.has_ended:
            if probe is None or now - probe.started_at >= PATIENCE_S:
                self._probe = _Probe(backend, now)
            return
        is_patience_over = now - max(probe.started_at, self._last_output_at) >= PATIENCE_S
        # A request in flight may belong to a model that thinks in silence, and that work would be lost.
        if is_patience_over and not backend.load.running and not self._has_stepped_aside:
            log.warning("The worker leaves its jobs to other workers until its server answers again.")
            self._has_stepped_aside = True
        if self._has_stepped_aside:
            self._lease_manager.step_aside()

    def _is_another_worker_ready(self) -> bool:
        others = [worker for worker in live_workers(self._db, self._worker.model) if worker.name != self._worker.name]
        return any(worker.ready and not worker.trouble for worker in others)
