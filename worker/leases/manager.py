"""The lease manager: it claims chunks of jobs, renews their leases, stores their results and hands them back."""

import logging
import math
import threading
import time
from collections.abc import Callable
from functools import partial

from fleet.errors import UnavailableError
from fleet.protocol.jobs import CHUNK_JOBS, Job
from fleet.store import closing, leases, run_weights
from fleet.store.database import Database
from fleet.store.runs import read_progress
from fleet.store.workers import Worker
from fleet.streams.publisher import Publisher
from worker.backends.supervisor import Supervisor
from worker.leases import poison_jobs
from worker.leases.chunk import HeldChunk
from worker.monitoring.job_metrics import JobMetrics

log = logging.getLogger(__name__)

_RENEWAL_INTERVAL_S = 0.4
"""This is far shorter than a lease, because a renewal also tells the worker of cancellations and pauses."""
_BACKOFF_AFTER_SHARING_S = 2.0
"""For this long after it has handed jobs to other workers, a worker takes no ticket, or it would get them again."""
_RUN_ALONE_POLL_S = 0.05


class LeaseManager:
    """Holds this worker's chunks, and decides when the worker takes another.

    Each Celery task calls `run_chunk` on a thread of its own. One periodic thread calls `tick`, which writes for all
    the chunks in one transaction. `on_chunk_end` gets a run's name and the jobs of each chunk that is released.
    `current_weights` says which runs the worker may take.
    """

    def __init__(
        self,
        db: Database,
        worker: Worker,
        supervisor: Supervisor,
        publisher: Publisher,
        job_metrics: JobMetrics,
        grace_s: float,
        on_chunk_end: Callable[[str, list[Job]], None],
        current_weights: Callable[[], run_weights.WorkerWeights | None] = lambda: None,
    ) -> None:
        self._db = db
        self._worker = worker
        self._supervisor = supervisor
        self._publisher = publisher
        self._job_metrics = job_metrics
        self._grace_s = grace_s
        self._on_chunk_end = on_chunk_end
        self._current_weights = current_weights
        self.tickets_taken = 0
        self.is_paused = True
        """Leasing is paused until the backend's weights are known to be the fleet's, and while they are swapped."""
        self.urgent_ticket_waiting = False
        """The feeder sets this when a ticket waits for which even a full worker makes room, such as a dead worker's."""
        self._lock = threading.Lock()
        self._chunks: list[HeldChunk] = []  # The oldest is first.
        self._runs_with_early_failures: set[int] = set()
        self._next_renewal_at = 0.0
        self._backoff_until = 0.0
        self._drain_deadline = math.inf
        self._last_tick_at = time.monotonic()
        self._last_busy_at = self._last_tick_at

    @property
    def draining(self) -> bool:
        """Whether the worker is shutting down."""
        return self._drain_deadline < math.inf

    @property
    def idle_s(self) -> float:
        """How long it has been since the worker held a chunk, or was restarting or reloading its backend."""
        return time.monotonic() - self._last_busy_at

    @property
    def is_hungry(self) -> bool:
        """Whether the batch is at most half full, with nothing to add. Busy workers share jobs with hungry ones."""
        backend = self._supervisor.backend
        is_half_empty = backend.load.running <= backend.info.max_sequences // 2
        return self.wants_more() and not backend.backlog and is_half_empty

    @property
    def has_waiting_sequences(self) -> bool:
        return self._supervisor.backend.load.waiting > 0

    @property
    def is_full(self) -> bool:
        return not self._supervisor.backend.wants_more

    def wants_more(self) -> bool:
        """Whether Celery should take another ticket from Redis."""
        backend = self._supervisor.backend
        if self.draining or self.is_paused or backend.failure or time.monotonic() < self._backoff_until:
            return False
        newest = self._chunks[-1:]  # A slice cannot fail if another thread empties the list.
        if any(poison_jobs.must_run_alone(chunk.lease.crashes) for chunk in newest):
            return False
        if backend.wants_more:
            return True
        return self.urgent_ticket_waiting and backend.backlog <= backend.info.max_sequences + CHUNK_JOBS

    def run_chunk(self, chunk_id: int, epoch: int, on_submitted: Callable[[], None]) -> str:
        """Claim a ticket's chunk and run it. Return a summary for Flower once its jobs are stored or handed back."""
        self.urgent_ticket_waiting = False
        # The backend is read before the claim, so the jobs cannot reach a later one that has other weights.
        backend = self._supervisor.backend
        try:
            claimed = self._claim(chunk_id, epoch)
        except UnavailableError:
            self._backoff_until = time.monotonic() + _RENEWAL_INTERVAL_S
            return "The chunk was not claimed, because Postgres cannot be reached. It will be queued again."
        self.tickets_taken += 1
        if claimed is None:
            return "The ticket was outdated or was for other weights, so nothing was run."

        lease, jobs, control = claimed
        chunk = HeldChunk(lease, jobs, backend, self._publisher, self._job_metrics)
        chunk.apply_control(control)
        with self._lock:
            self._chunks.append(chunk)
            if self.draining or self.is_paused:
                chunk.stop("suspended")
        if poison_jobs.must_run_alone(lease.crashes):
            self._wait_until_alone(chunk)
        chunk.submit()
        on_submitted()
        chunk.released.wait()

        self._on_chunk_end(lease.run, jobs)
        summary = chunk.summary()
        log.debug("Chunk %d has ended: %s.", chunk_id, summary, extra={"run": lease.run})
        return summary

    def cancel_chunk(self, chunk_id: int) -> None:
        """Cancel a chunk's jobs, because its Celery task was terminated."""
        for chunk in list(self._chunks):
            if chunk.lease.chunk == chunk_id:
                chunk.stop("cancelled")

    def share_unstarted_jobs(self, peer_count: int) -> None:
        """Hand back enough of the newest unstarted jobs that this worker and its peers get equal parts."""
        backend = self._supervisor.backend
        unstarted: list[int] = []
        for chunk in list(self._chunks):
            if chunk.backend is backend:
                unstarted += chunk.job_ids_without_tokens()
        waiting_count = min(len(unstarted), backend.load.waiting)
        shared_count = math.ceil(waiting_count * peer_count / (peer_count + 1))
        if not shared_count:
            return
        self._backoff_until = time.monotonic() + _BACKOFF_AFTER_SHARING_S
        for job_id in unstarted[-shared_count:]:
            backend.suspend(job_id, only_unstarted=True)

    def resume_leasing(self) -> None:
        self.is_paused = False

    def pause_leasing(self) -> None:
        """Take no more chunks, and hand back the jobs that have not started. The running jobs finish."""
        with self._lock:
            self.is_paused = True
            for chunk in self._chunks:
                for job_id in chunk.job_ids_without_tokens():
                    chunk.backend.suspend(job_id, only_unstarted=True)

    def drain(self) -> None:
        """Begin to shut down: hand back every unfinished job with its tokens, within the grace period."""
        self._supervisor.stop_restarting()
        with self._lock:
            self._drain_deadline = min(self._drain_deadline, time.monotonic() + self._grace_s)
            for chunk in self._chunks:
                chunk.stop("suspended")

    def tick(self) -> None:
        """Store the chunks that have ended, and renew the leases when due. If a write fails, the next tick retries."""
        now = time.monotonic()
        chunks = list(self._chunks)
        self._account_for_time(chunks, now)
        if now >= self._drain_deadline:
            # The grace period is over. What is not stored goes to another worker when its lease expires.
            for chunk in chunks:
                self._release(chunk)
            return
        for chunk in chunks:
            if chunk.backend.failure:
                chunk.handle_backend_failure()

        is_renewal_due = now >= self._next_renewal_at
        to_write = [chunk for chunk in chunks if is_renewal_due or chunk.needs_write_now]
        self._write(to_write)
        if self._runs_with_early_failures:
            closing.halt_failing(self._db, list(self._runs_with_early_failures))
            self._runs_with_early_failures.clear()
        if any(chunk.released.is_set() for chunk in to_write):
            self.close_finished_runs()
        if is_renewal_due:
            self._next_renewal_at = now + _RENEWAL_INTERVAL_S

    def close_finished_runs(self) -> None:
        """Mark the model's runs that have no work left as finished, and announce that on their streams."""
        for run in closing.close_runs(self._db, self._worker.model):
            self._publisher.add_run_end(read_progress(self._db, run))

    def _claim(self, chunk_id: int, epoch: int) -> leases.Claim | None:
        weights = self._current_weights()
        loaded = weights.loaded if weights else None
        claim = partial(leases.claim, self._db, self._worker.name, self._worker.model, chunk_id, epoch, loaded)
        claimed = claim()
        if claimed or weights is None:
            return claimed
        run_weights.adopt_weights(self._db, self._worker.model, chunk_id, weights.own)
        if run_weights.turn_down_ticket(self._db, chunk_id, epoch, weights.loaded):
            self._backoff_until = time.monotonic() + _RENEWAL_INTERVAL_S  # Leave the next ticket to another worker.
            return None
        return claim()

    def _wait_until_alone(self, chunk: HeldChunk) -> None:
        """Wait for the other chunks to end, so that the next crash can only be this one's doing."""
        while len(self._chunks) > 1 and not chunk.is_stopping:
            time.sleep(_RUN_ALONE_POLL_S)

    def _account_for_time(self, chunks: list[HeldChunk], now: float) -> None:
        """Note whether the worker is busy, and divide the time since the last tick among the chunks by their jobs."""
        backend = self._supervisor.backend
        if chunks or backend.failure or backend.reloading:
            self._last_busy_at = now
        elapsed_s = now - self._last_tick_at
        self._last_tick_at = now
        job_count = max(1, sum(chunk.unstored_job_count for chunk in chunks))
        for chunk in chunks:
            chunk.add_worker_time(elapsed_s * chunk.unstored_job_count / job_count)

    def _write(self, chunks: list[HeldChunk]) -> None:
        """Store the chunks' updates, which renews their leases. Release those that are done, or whose lease is lost."""
        if not chunks:
            return
        updates = [chunk.pending_update() for chunk in chunks]
        control_by_lease = leases.write_updates(self._db, self._worker.name, updates)
        for chunk, update in zip(chunks, updates, strict=True):
            control = control_by_lease.get(chunk.lease)
            if control is None:
                _log_lost_lease(chunk.lease)
                self._release(chunk)
                continue
            chunk.mark_stored(update)
            chunk.apply_control(control)
            self._note_results(update)
            if not update.kept:
                self._release(chunk)

    def _note_results(self, update: leases.LeaseUpdate) -> None:
        """Tell the supervisor of successes. Note failures among a run's first jobs, too many of which halt the run."""
        for number, result in update.results.items():
            if result.status == "succeeded":
                self._supervisor.note_success()
            elif result.status == "failed" and number <= closing.WATCHED_JOBS:
                self._runs_with_early_failures.add(update.lease.run_id)

    def _release(self, chunk: HeldChunk) -> None:
        """Let the chunk's Celery task return, and remove its remaining jobs from the backend."""
        with self._lock:
            self._chunks.remove(chunk)
        chunk.released.set()
        chunk.stop("suspended")


def _log_lost_lease(lease: leases.Lease) -> None:
    log.warning(
        "This worker lost its lease on chunk %d, because the lease expired or the run was deleted."
        " It drops the chunk's unfinished jobs. If the run still needs them, they are queued again.",
        lease.chunk,
        extra={"run": lease.run},
    )
