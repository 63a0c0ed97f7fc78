"""One leased chunk of jobs: it submits them to the backend, and collects their results until those are stored.

A job is known here by its number, which is its place in the run. The backend knows it by an id of its own.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Literal

from engine.config import ModelInfo
from engine.errors import EngineError, RequestError
from engine.results import Delta, Result, Snapshot, Suspended
from fleet.protocol.jobs import Job
from fleet.protocol.json_text import to_json
from fleet.protocol.results import failed_result, for_storage, stopped_result
from fleet.store.leases import ControlMessage, Lease, LeaseUpdate
from fleet.store.model_version import setup_of
from fleet.streams.frames import JobStream
from fleet.streams.publisher import Publisher
from fleet.wording import plural
from worker.backends.base import Backend, Event
from worker.leases import poison_jobs
from worker.monitoring.job_metrics import JobMetrics, JobTimes

log = logging.getLogger(__name__)

_MOST_SETUP_BYTES = 2000  # A setup is part of a key, and Postgres cannot index more than about 2,700 bytes.

StopReason = Literal["suspended", "cancelled", "expired"]
"""A suspended job goes back to the queue with its tokens. A cancelled or an expired one ends with its text so far."""


class HeldChunk:
    """The state of each job in a chunk, which three threads share.

    The Celery task's thread submits the jobs, the backend's thread reports their events, and the lease manager's
    thread stores what has ended. Until it is stored, a job is in exactly one of `_unfinished`, `_results` and
    `_to_hand_back`.
    """

    def __init__(
        self, lease: Lease, jobs: list[Job], backend: Backend, publisher: Publisher, job_metrics: JobMetrics
    ) -> None:
        self.lease = lease
        self.backend = backend
        self.released = threading.Event()
        """It is set once this worker has given up the lease, or has lost it."""
        self._jobs = {job.number: job for job in jobs}
        self._publisher = publisher
        self._job_metrics = job_metrics
        self._setup = _describe_setup(backend.info)
        self._times = {job.number: JobTimes(lease.waited_s) for job in jobs}
        self._streams = {
            job.number: JobStream(lease.run, job.custom_id, job.number, lease.attempt, job.request.stream)
            for job in jobs
        }

        self._lock = threading.RLock()
        # The value is the job's id in the backend, or None until the job is submitted.
        self._unfinished: dict[int, int | None] = {job.number: None for job in jobs}
        self._results: dict[int, Result] = {}
        # The value is the job's snapshot and its partial result, or None if there are no tokens to save.
        self._to_hand_back: dict[int, tuple[Snapshot, Result] | None] = {}
        self._stop_reasons: dict[int, StopReason] = {}
        self._was_in_crash = False
        self._unstored_worker_s = 0.0
        self._stored_statuses: Counter[str] = Counter()
        self._stored_tokens = 0

    @property
    def needs_write_now(self) -> bool:
        """Whether there are jobs to hand back, or the last job has ended.

        Other results wait for the lease's next renewal, which stores them at no extra cost.
        """
        has_just_finished = bool(self._results) and not self._unfinished
        return has_just_finished or bool(self._to_hand_back)

    @property
    def is_stopping(self) -> bool:
        """Whether every unfinished job has been told to stop."""
        return self._unfinished.keys() <= self._stop_reasons.keys()

    @property
    def unstored_job_count(self) -> int:
        return len(self._unfinished) + len(self._results) + len(self._to_hand_back)

    def add_worker_time(self, seconds: float) -> None:
        """Count some of the worker's time towards this chunk's run, for the usage report."""
        self._unstored_worker_s += seconds

    def submit(self) -> None:
        """Start every job in the backend. A job that the backend refuses fails alone."""
        for job in self._jobs.values():
            try:
                job_id = self._start(job)
            except EngineError:
                self.handle_backend_failure()
                return
            except RequestError as error:
                self._fail(job.number, RequestError(error.message, error.code))
            except Exception as error:  # Whatever a row does to the tokenizer, the other rows must go on.
                log.exception("A job could not be started, and has failed.", extra=self._log_fields(job.number))
                self._fail(job.number, RequestError(f"{error!r:.500}", "internal_error"))
            else:
                with self._lock:
                    if job.number in self._unfinished:  # A quick job may have ended already.
                        self._unfinished[job.number] = job_id
                        self._stop_in_backend_if_asked(job.number)

    def apply_control(self, control: ControlMessage) -> None:
        """Stop the jobs that the user has cancelled, or all of them if the run is not active any more."""
        self.stop("cancelled", control.cancelled)
        if control.run_state == "cancelled":
            self.stop("cancelled")
        elif control.run_state == "expired":
            self.stop("expired")
        elif control.run_state != "active":
            self.stop("suspended")

    def stop(self, reason: StopReason, numbers: Iterable[int] | None = None) -> None:
        """Take some jobs, or by default all, out of the backend.

        Cancelling or expiring a job overrides an earlier suspension. Nothing overrides those two.
        """
        with self._lock:
            if numbers is None:
                numbers = list(self._unfinished)
            for number in numbers:
                earlier_reason = self._stop_reasons.get(number)
                if number not in self._unfinished or earlier_reason in (reason, "cancelled", "expired"):
                    continue
                self._stop_reasons[number] = reason
                self._stop_in_backend_if_asked(number)

    def job_ids_without_tokens(self) -> list[int]:
        """The backend's ids of the jobs that it has given no token yet."""
        with self._lock:
            return [job_id for job_id in self._submitted_job_ids() if not self.backend.has_begun(job_id)]

    def handle_backend_failure(self) -> None:
        """Hand the unfinished jobs back, or fail a poison job. The crash counts only if a job was in the backend."""
        with self._lock:
            if self._submitted_job_ids():
                self._was_in_crash = True
            if self._was_in_crash and poison_jobs.is_poison(self.lease.crashes, len(self._jobs)):
                message = f"it crashed or hung the engine while running alone: {self.backend.failure}"
                for number in list(self._unfinished):
                    self._fail(number, RequestError(message, "engine_crash"))
            for number in self._unfinished:
                self._to_hand_back[number] = None
            self._unfinished.clear()

    def pending_update(self) -> LeaseUpdate:
        """All that is not stored yet. The chunk keeps it until `mark_stored`, so a failed write can be repeated."""
        with self._lock:
            requeue = self._plan_requeue()
            return LeaseUpdate(
                self.lease,
                results=dict(self._results),
                kept=list(self._unfinished),
                returned=requeue.chunks if self._to_hand_back else [],
                snapshots={number: saved for number, saved in self._to_hand_back.items() if saved},
                crashes=requeue.crashes,
                open_tokens=sum(self.backend.completion_tokens(job_id) for job_id in self._submitted_job_ids()),
                seconds=self._unstored_worker_s,
                setup=self._setup,
            )

    def mark_stored(self, update: LeaseUpdate) -> None:
        """Forget what Postgres has committed. Only now are the results announced on the streams and counted."""
        with self._lock:
            self._unstored_worker_s -= update.seconds
            for number, result in update.results.items():
                del self._results[number]
                self._stored_statuses[result.status] += 1
                self._stored_tokens += result.usage.completion_tokens
                self._publisher.add(self._streams[number], result)
                self._job_metrics.record(result, self._times[number])
                if result.error:
                    # The error's message may quote the prompt, so only its code is logged.
                    message = "A job failed with the error code %s. Its result has the full message."
                    log.warning(message, result.error.code, extra=self._log_fields(number))
            for numbers in update.returned:
                for number in numbers:
                    del self._to_hand_back[number]

    def summary(self) -> str:
        """What became of the jobs, such as "60 succeeded, 4 handed back; 900 tokens"."""
        counts = [f"{count} {status}" for status, count in self._stored_statuses.items()]
        handed_back = len(self._jobs) - self._stored_statuses.total()
        if handed_back:
            counts.append(f"{handed_back} handed back")
        return f"{', '.join(counts)}; {plural(self._stored_tokens, 'token')}"

    def _start(self, job: Job) -> int:
        request = job.request
        timeout_s = request.options.timeout_s or self.lease.timeout_s
        options = request.options.model_copy(update={"seed": job.seed, "timeout_s": timeout_s})
        # A retry may keep some earlier choices. If the weights have changed since, all are generated again.
        has_same_weights = request.kept_from in (None, self.backend.info.revision)
        choices = request.choices if has_same_weights else None
        listener = partial(self._on_event, job.number)
        times = self._times[job.number]
        times.submit_began_at = time.monotonic()
        job_id = self.backend.start(
            request.prompt, options, listener, resume=job.snapshot, urgent=self.lease.urgent, choices=choices
        )
        times.submitted_at = time.monotonic()
        return job_id

    def _on_event(self, number: int, event: Event) -> None:
        """The listener of every job. It runs on the backend's thread for each token, so it must be quick."""
        if isinstance(event, Delta):
            times = self._times[number]
            if not times.first_text_at:
                times.first_text_at = time.monotonic()
            if not self.released.is_set():
                self._publisher.add(self._streams[number], event)
        elif isinstance(event, EngineError):
            self._was_in_crash = True
            self.handle_backend_failure()
        else:
            self._on_job_end(number, event)

    def _on_job_end(self, number: int, event: Result | Suspended) -> None:
        self._times[number].ended_at = time.monotonic()
        backend_result = event.partial if isinstance(event, Suspended) else event
        request = self._jobs[number].request
        result = for_storage(backend_result, self.lease.attempt, request.prompt, request.warnings)
        with self._lock:
            if number not in self._unfinished:
                return
            del self._unfinished[number]
            # The lease manager suspends unstarted jobs directly in the backend, so those have no reason here.
            reason = self._stop_reasons.get(number, "suspended")
            if isinstance(event, Suspended) and reason == "suspended":
                has_tokens = result.usage.completion_tokens > 0
                self._to_hand_back[number] = (event.snapshot, result) if has_tokens else None
            elif result.status == "cancelled":
                self._results[number] = stopped_result(result, reason)
            else:
                self._results[number] = result

    def _fail(self, number: int, error: RequestError) -> None:
        with self._lock:
            if number in self._unfinished:
                del self._unfinished[number]
                self._results[number] = failed_result(error, self.backend.info.revision, self.lease.attempt)

    def _stop_in_backend_if_asked(self, number: int) -> None:
        job_id = self._unfinished[number]
        reason = self._stop_reasons.get(number)
        if job_id is None or reason is None:
            return
        if reason == "suspended":
            self.backend.suspend(job_id)
        else:
            self.backend.cancel(job_id)

    def _plan_requeue(self) -> poison_jobs.Requeue:
        numbers = list(self._to_hand_back)
        if self._was_in_crash:
            return poison_jobs.requeue_after_crash(self.lease.crashes, numbers)
        return poison_jobs.Requeue([numbers], self.lease.crashes)

    def _submitted_job_ids(self) -> list[int]:
        return [job_id for job_id in self._unfinished.values() if job_id is not None]

    def _log_fields(self, number: int) -> dict[str, object]:
        return {"run": self.lease.run, "job": self._streams[number].custom_id}


def _describe_setup(info: ModelInfo) -> str:
    """The JSON that records with which weights and settings this worker generated a run's results."""
    setup: dict[str, object] = {**setup_of(info), "defaults": info.defaults.given(), "warnings": info.warnings}
    if len(to_json(setup).encode()) > _MOST_SETUP_BYTES:
        setup["warnings"] = ["The worker's log has a warning about the model."] if info.warnings else []
    if len(to_json(setup).encode()) > _MOST_SETUP_BYTES:
        setup["defaults"] = {name: value for name, value in info.defaults.given().items() if name != "stop"}
    return to_json(setup)
