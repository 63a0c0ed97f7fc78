"""A chunk while this worker holds it: its jobs in the engine, and what has come of them."""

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
from fleet.streams.frames import JobStream
from fleet.streams.publisher import Publisher
from worker.backends.base import Backend, Event
from worker.leases import poison_jobs
from worker.monitoring.job_metrics import JobMetrics, JobTimes

log = logging.getLogger(__name__)

Stop = Literal["suspend", "cancelled", "expired"]


def _setup_of(info: ModelInfo) -> str:
    setup = {"revision": info.revision, "dtype": info.precision, "template": info.template}
    return to_json(setup | {"defaults": info.defaults.given()})


class HeldChunk:
    """A task's thread submits the jobs, the engine's thread ends them, and the lease manager's thread stores them."""

    def __init__(
        self, lease: Lease, jobs: list[Job], backend: Backend, publisher: Publisher, job_metrics: JobMetrics
    ) -> None:
        self.lease, self.backend = lease, backend
        self.released = threading.Event()
        self._jobs, self._publisher, self._job_metrics = jobs, publisher, job_metrics
        self._times = {job.number: JobTimes(lease.waited_s) for job in jobs}
        self._sources = {
            j.number: JobStream(lease.run, j.custom_id, j.number, lease.attempt, j.request.stream) for j in jobs
        }
        self._lock = threading.RLock()
        # The jobs that have not ended, each with its id in the engine once it has one.
        self._open: dict[int, int | None] = dict.fromkeys(self._sources)
        self._stops: dict[int, Stop] = {}
        self._outcomes: dict[int, Result] = {}
        self._returned: dict[int, tuple[Snapshot, Result] | None] = {}
        self._crashed = False
        self._tally: Counter[str] = Counter()
        self._tokens = 0
        self._seconds = 0.0
        self._setup = _setup_of(backend.info)

    @property
    def is_due(self) -> bool:
        """Whether someone waits on its next entry. Other results go with the lease's renewal, at no extra cost."""
        return bool(self._returned or (self._outcomes and not self._open))

    @property
    def stopping(self) -> bool:
        return self._open.keys() <= self._stops.keys()

    @property
    def unstored(self) -> int:
        return len(self._open) + len(self._outcomes) + len(self._returned)

    def charge(self, seconds: float) -> None:
        self._seconds += seconds

    def submit(self) -> None:
        for job in self._jobs:
            options = job.request.options
            options = options.model_copy(
                update={"seed": job.seed, "timeout_s": options.timeout_s or self.lease.timeout_s}
            )
            listener = partial(self._listen, job.number)
            # No job mixes two sets of weights, so under others a retry keeps no choice.
            choices = job.request.choices if job.request.kept_from in (None, self.backend.info.revision) else None
            times = self._times[job.number]
            times.begun = time.monotonic()
            try:
                job_id = self.backend.start(
                    job.request.prompt, options, listener, job.snapshot, self.lease.recovered, choices
                )
            except EngineError:
                self.abandon()
                return
            except RequestError as error:
                self._fail(job.number, RequestError(error.message, error.code))
            except Exception as error:  # Whatever a row does to the tokenizer, it fails alone.
                log.exception("Cannot start a job.", extra=self._naming(job.number))
                self._fail(job.number, RequestError(f"{error!r:.500}", "internal_error"))
            else:
                times.submitted = time.monotonic()
                with self._lock:
                    if job.number in self._open:
                        self._open[job.number] = job_id
                        self._pass_on_stop(job.number)

    def apply_control(self, control: ControlMessage) -> None:
        self.stop("cancelled", control.cancelled)
        if control.run_state == "cancelled" or control.run_state == "expired":
            self.stop(control.run_state)
        elif control.run_state != "active":
            self.stop("suspend")

    def stop(self, how: Stop, numbers: Iterable[int] | None = None) -> None:
        """Take jobs, by default all, out of the engine. A job that is being ended is not merely suspended."""
        with self._lock:
            for number in list(self._open) if numbers is None else numbers:
                earlier = self._stops.get(number)
                if number in self._open and earlier != how and earlier in (None, "suspend"):
                    self._stops[number] = how
                    self._pass_on_stop(number)

    def unstarted(self) -> list[int]:
        """The engine's ids of jobs that it has given no token yet."""
        with self._lock:
            return [i for i in self._open.values() if i is not None and not self.backend.has_begun(i)]

    def abandon(self) -> None:
        """The engine is gone. Its jobs go back, under suspicion if they were in it."""
        with self._lock:
            self._crashed |= any(job_id is not None for job_id in self._open.values())
            if self._crashed and poison_jobs.is_poison(self.lease.crashes, len(self._jobs)):
                cause = f"it crashed or hung the engine while running alone: {self.backend.failure}"
                for number in list(self._open):
                    self._fail(number, RequestError(cause, "engine_crash"))
            self._returned |= dict.fromkeys(self._open)
            self._open.clear()

    def entry(self) -> LeaseUpdate:
        with self._lock:
            returned, crashes = list(self._returned), self.lease.crashes
            parts, crashes = poison_jobs.after_crash(crashes, returned) if self._crashed else ([returned], crashes)
            return LeaseUpdate(
                self.lease,
                dict(self._outcomes),
                kept=list(self._open),
                returned=parts if returned else [],
                snapshots={number: saved for number, saved in self._returned.items() if saved},
                crashes=crashes,
                open_tokens=sum(self.backend.completion_tokens(i) for i in self._open.values() if i is not None),
                seconds=self._seconds,
                setup=self._setup,
            )

    def stored(self, entry: LeaseUpdate) -> None:
        with self._lock:
            self._seconds -= entry.seconds
            for number, outcome in entry.outcomes.items():
                del self._outcomes[number]
                self._tally[outcome.status] += 1
                self._tokens += outcome.usage.completion_tokens
                self._publisher.add(self._sources[number], outcome)
                self._job_metrics.note(outcome, self._times[number])
                if outcome.error:  # Its message may quote the prompt.
                    log.warning("A job failed: %s.", outcome.error.code, extra=self._naming(number))
            for number in (number for part in entry.returned for number in part):
                del self._returned[number]

    def summary(self) -> str:
        counts = self._tally + Counter({"handed back": len(self._jobs) - self._tally.total()})
        return f"{', '.join(f'{count} {status}' for status, count in counts.items())}; {self._tokens} tokens"

    def _naming(self, number: int) -> dict[str, object]:
        return {"run": self.lease.run, "job": self._sources[number].custom_id}

    def _pass_on_stop(self, number: int) -> None:
        if (job_id := self._open[number]) is not None and (how := self._stops.get(number)):
            (self.backend.suspend if how == "suspend" else self.backend.cancel)(job_id)

    def _fail(self, number: int, failure: RequestError) -> None:
        with self._lock:
            if number in self._open:
                del self._open[number]
                self._outcomes[number] = failed_result(failure, self.backend.info.revision, self.lease.attempt)

    def _listen(self, number: int, event: Event) -> None:
        if isinstance(event, Delta):
            if not (times := self._times[number]).first_text:
                times.first_text = time.monotonic()
            if not self.released.is_set():
                self._publisher.add(self._sources[number], event)
        elif isinstance(event, EngineError):
            self._crashed = True
            self.abandon()
        else:
            self._end(number, event)

    def _end(self, number: int, event: Result | Suspended) -> None:
        self._times[number].ended = time.monotonic()
        result = event if isinstance(event, Result) else event.partial
        outcome = for_storage(result, self.lease.attempt)
        with self._lock:
            if number not in self._open:
                return
            del self._open[number]
            how = self._stops.get(number, "suspend")
            if isinstance(event, Suspended) and how == "suspend":
                self._returned[number] = (event.snapshot, outcome) if result.usage.completion_tokens else None
            else:
                self._outcomes[number] = stopped_result(outcome, how) if outcome.status == "cancelled" else outcome
