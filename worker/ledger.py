"""The chunks that this worker holds, and their writes to the store."""

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from engine.api import Engine
from fleet.store import leases, runs
from fleet.store.database import Database
from fleet.store.tickets import LEASE_S
from fleet.store.workers import Worker
from fleet.streams.publisher import Publisher
from worker.chunk import HeldChunk

log = logging.getLogger(__name__)

_RENEW_S = LEASE_S / 8
_GRACE_S = 25


class Ledger:
    def __init__(
        self, db: Database, worker: Worker, engine: Engine, publisher: Publisher, on_ticket: Callable[[], None]
    ) -> None:
        self._db, self._worker, self._engine = db, worker, engine
        self._publisher, self._on_ticket = publisher, on_ticket
        self._lock = threading.Lock()
        self._held: set[HeldChunk] = set()
        self._maybe_finished: set[int] = set()
        self._next_renewal = 0.0
        self._give_up_at = math.inf

    @property
    def _draining(self) -> bool:
        return self._give_up_at < math.inf

    def wants_more(self) -> bool:
        return self._engine.wants_more and not self._draining and not self._engine.failure

    def figures(self) -> dict[str, Any]:
        return {"model": self._worker.model, "device": self._worker.device, **asdict(self._engine.load)}

    def run(self, chunk: int, epoch: int, on_submitted: Callable[[], None]) -> str:
        """Serve one ticket, and return when its jobs are stored or handed back."""
        claimed = leases.claim(self._db, self._worker.name, self._worker.model, chunk, epoch)
        self._on_ticket()
        if claimed is None:
            return "an outdated ticket"
        held = HeldChunk(*claimed, self._engine, self._publisher)
        with self._lock:
            self._held.add(held)
            if self._draining:
                held.suspend()
        held.submit()
        on_submitted()
        held.released.wait()
        return held.summary()

    def drain(self) -> None:
        """Save every unfinished job and hand it back."""
        with self._lock:
            self._give_up_at = min(self._give_up_at, time.monotonic() + _GRACE_S)
            for held in self._held:
                held.suspend()

    def tick(self) -> None:
        """Store what has ended, and now and then renew every lease. After a failure, the next tick repeats it."""
        now = time.monotonic()
        with self._lock:
            due = [held for held in self._held if held.has_news or now >= self._next_renewal]
        if now >= self._give_up_at:
            for held in due:
                self._release(held)
            return
        if due:
            self._settle(due)
        if now >= self._next_renewal:
            self._next_renewal = now + _RENEW_S
        if self._maybe_finished:
            for run in runs.mark_finished(self._db, list(self._maybe_finished)):
                self._publisher.add_run_end(runs.read_progress(self._db, run))
            self._maybe_finished.clear()

    def _settle(self, chunks: list[HeldChunk]) -> None:
        entries = [held.entry() for held in chunks]
        standing = leases.settle(self._db, self._worker.name, entries)
        for held, entry in zip(chunks, entries, strict=True):
            if held.lease in standing:
                held.stored(entry)
            else:
                log.warning("Lost the lease on chunk %d of %s.", held.lease.chunk, held.lease.run)
            if entry.release or held.lease not in standing:
                self._release(held)
                self._maybe_finished.add(held.lease.run_id)

    def _release(self, held: HeldChunk) -> None:
        with self._lock:
            self._held.remove(held)
        held.released.set()
        held.suspend()
