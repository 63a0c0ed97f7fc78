"""The chunks that this worker holds, and their writes to the store."""

import logging
import math
import threading
import time
from collections.abc import Callable

from fleet.errors import UnavailableError
from fleet.protocol.jobs import CHUNK_JOBS
from fleet.store import closing, leases
from fleet.store.database import Database
from fleet.store.runs import read_progress
from fleet.store.workers import Worker
from fleet.streams.publisher import Publisher
from worker.backends.supervisor import Supervisor
from worker.leases import poison_jobs
from worker.leases.chunk import HeldChunk
from worker.leases.sessions import Sessions
from worker.monitoring.job_metrics import JobMetrics

log = logging.getLogger(__name__)

_RENEW_S = 0.4  # A renewal also tells the worker of cancellations and pauses.
_AFTER_SHARING_S = 2.0


class LeaseManager:
    def __init__(
        self,
        db: Database,
        me: Worker,
        supervisor: Supervisor,
        publisher: Publisher,
        job_metrics: JobMetrics,
        grace_s: float,
    ) -> None:
        self._db, self._me, self._supervisor, self._publisher, self._grace_s = db, me, supervisor, publisher, grace_s
        self._job_metrics, self._lock = job_metrics, threading.Lock()
        self._held: list[HeldChunk] = []  # oldest first
        self._failing_runs: set[int] = set()
        self._next_renewal = self._closed_until = 0.0
        self._give_up_at = math.inf
        self._last_busy = self._last_tick = time.monotonic()
        self.sessions = Sessions(db, supervisor)
        self.tickets_taken = 0
        self.is_open = False
        """It is shut until the weights are known to be the fleet's, and while they change."""
        self.urgent = False
        """A dead worker's chunks or a session's steps are waiting, for which even a full worker makes room."""

    @property
    def draining(self) -> bool:
        return self._give_up_at < math.inf

    @property
    def idle_s(self) -> float:
        return time.monotonic() - self._last_busy

    @property
    def hungry(self) -> bool:
        backend = self._supervisor.backend
        return self.wants_more() and not backend.backlog and backend.load.running <= backend.info.max_sequences // 2

    @property
    def has_waiting(self) -> bool:
        return self._supervisor.backend.load.waiting > 0

    @property
    def is_full(self) -> bool:
        return not self._supervisor.backend.wants_more

    def wants_more(self) -> bool:
        backend, last = self._supervisor.backend, self._held[-1:]
        if self.draining or not self.is_open or backend.failure or time.monotonic() < self._closed_until:
            return False
        if last and poison_jobs.must_run_alone(last[0].lease.crashes):
            return False
        return backend.wants_more or (self.urgent and backend.backlog <= backend.info.max_sequences + CHUNK_JOBS)

    def run(self, chunk: int, epoch: int, on_submitted: Callable[[], None]) -> str:
        """Serve one ticket, and return when its jobs are stored or handed back."""
        self.urgent = False
        try:
            claimed = leases.claim(self._db, self._me.name, self._me.model, chunk, epoch)
        except UnavailableError:
            self._closed_until = time.monotonic() + _RENEW_S
            return "not claimed, because Postgres is away"
        self.tickets_taken += 1
        if claimed is None:
            return "an outdated ticket"
        lease, jobs, control = claimed
        held = HeldChunk(lease, jobs, self._supervisor.backend, self._publisher, self._job_metrics)
        held.apply_control(control)
        with self._lock:
            self._held.append(held)
            if self.draining or not self.is_open:
                held.stop("suspend")
        while poison_jobs.must_run_alone(lease.crashes) and len(self._held) > 1 and not held.stopping:
            time.sleep(0.05)
        held.submit()
        on_submitted()
        held.released.wait()
        self.sessions.note(lease.run, jobs)
        log.debug("Chunk %d has ended: %s.", chunk, held.summary(), extra={"run": lease.run})
        return held.summary()

    def terminate(self, chunk: int) -> None:
        for held in list(self._held):
            if held.lease.chunk == chunk:
                held.stop("cancelled")

    def share(self, peers: int) -> None:
        """Hand back the part of the unstarted jobs that falls to `peers` other workers."""
        backend = self._supervisor.backend
        unstarted = [job_id for held in list(self._held) if held.backend is backend for job_id in held.unstarted()]
        if count := math.ceil(min(len(unstarted), backend.load.waiting) * peers / (peers + 1)):
            self._closed_until = time.monotonic() + _AFTER_SHARING_S  # Or this worker would take them again.
            for job_id in unstarted[-count:]:
                backend.suspend(job_id, only_unstarted=True)

    def reopen(self) -> None:
        self.is_open = True

    def wind_down(self) -> None:
        """Take no more work, and hand back the jobs that have not begun."""
        with self._lock:
            self.is_open = False
            for held in self._held:
                for job_id in held.unstarted():
                    held.backend.suspend(job_id, only_unstarted=True)

    def drain(self) -> None:
        """Save every unfinished job and hand it back."""
        self._supervisor.retire()
        with self._lock:
            self._give_up_at = min(self._give_up_at, time.monotonic() + self._grace_s)
            for held in self._held:
                held.stop("suspend")

    def tick(self) -> None:
        """Store what has ended, and now and then renew every lease. After a failure, the next tick repeats it."""
        now, chunks = time.monotonic(), list(self._held)
        if chunks or self._supervisor.backend.failure or self._supervisor.backend.reloading:
            self._last_busy = now
        elapsed_s, self._last_tick = now - self._last_tick, now
        jobs = max(1, sum(held.unstored for held in chunks))
        for held in chunks:
            held.charge(elapsed_s * held.unstored / jobs)
        if now >= self._give_up_at:
            for held in chunks:
                self._release(held)
            return
        for held in chunks:
            if held.backend.failure:
                held.abandon()
        renewing = now >= self._next_renewal
        released = self._settle([held for held in chunks if renewing or held.is_due])
        if self._failing_runs:
            closing.halt_failing(self._db, list(self._failing_runs))
            self._failing_runs.clear()
        if released:
            self.close_runs()
        if renewing:
            self._next_renewal = now + _RENEW_S

    def close_runs(self) -> None:
        for run in closing.close_runs(self._db, self._me.model):
            self._publisher.add_run_end(read_progress(self._db, run))

    def _settle(self, chunks: list[HeldChunk]) -> bool:
        """Return whether a chunk was released."""
        entries = [held.entry() for held in chunks]
        standing = leases.settle(self._db, self._me.name, entries) if entries else {}
        for held, entry in zip(chunks, entries, strict=True):
            if control := standing.get(held.lease):
                held.stored(entry)
                held.apply_control(control)
                self._note(entry)
            else:
                log.warning("Lost the lease on chunk %d.", held.lease.chunk, extra={"run": held.lease.run})
            if not (control and entry.kept):
                self._release(held)
        return any(held.released.is_set() for held in chunks)

    def _note(self, entry: leases.LeaseUpdate) -> None:
        for number, outcome in entry.outcomes.items():
            if outcome.status == "succeeded":
                self._supervisor.note_success()
            elif outcome.status == "failed" and number <= closing.WATCHED_JOBS:
                self._failing_runs.add(entry.lease.run_id)

    def _release(self, held: HeldChunk) -> None:
        with self._lock:
            self._held.remove(held)
        held.released.set()
        held.stop("suspend")
