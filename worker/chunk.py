"""A chunk while this worker holds it: its jobs in the engine, and what has come of them."""

import logging
import threading
from collections import Counter
from functools import partial

from engine.api import Engine
from engine.errors import EngineError, RequestError
from engine.results import Delta, Result, Snapshot
from engine.text.generation import Event
from fleet.jobs import Job
from fleet.outcomes import Failure, Outcome
from fleet.store.leases import Entry, Lease
from fleet.streams.frames import Source
from fleet.streams.publisher import Publisher

log = logging.getLogger(__name__)


class HeldChunk:
    """A task's thread submits the jobs, the engine's thread ends them, and the ledger's thread stores them."""

    def __init__(self, lease: Lease, jobs: list[Job], engine: Engine, publisher: Publisher) -> None:
        self.lease = lease
        self.released = threading.Event()
        self._jobs, self._engine, self._publisher = jobs, engine, publisher
        self._sources = {
            job.number: Source(lease.run, job.custom_id, job.number, lease.attempt, job.request.stream) for job in jobs
        }
        self._lock = threading.Lock()
        self._engine_ids: list[int] = []
        self._open = {job.number for job in jobs}
        self._unstored = dict.fromkeys(job.number for job in jobs)
        self._outcomes: dict[int, Outcome] = {}
        self._snapshots: dict[int, Snapshot] = {}
        self._suspended = False
        self._statuses: Counter[str] = Counter()
        self._tokens = 0

    @property
    def has_news(self) -> bool:
        return bool(self._outcomes) or not self._open

    def submit(self) -> None:
        for job in self._jobs:
            options = job.request.options
            options = options.model_copy(
                update={"seed": job.seed, "timeout_s": options.timeout_s or self.lease.timeout_s}
            )
            listener = partial(self._listen, job.number)
            try:
                self._engine_ids.append(self._engine.start(job.request.prompt, options, listener, job.snapshot))
            except EngineError as error:
                listener(error)
            except RequestError as error:
                self._fail(job.number, Failure(error.code, str(error)))
            except Exception as error:  # Whatever a row does to the tokenizer, it fails alone.
                log.exception("Cannot start job %d of %s", job.number, self.lease.run)
                self._fail(job.number, Failure("internal_error", f"{error!r:.500}"))
        if self._suspended:
            self.suspend()

    def suspend(self) -> None:
        """Take the jobs out of the engine. Each then ends with a snapshot."""
        self._suspended = True
        for job_id in list(self._engine_ids):
            self._engine.suspend(job_id)

    def entry(self) -> Entry:
        open_tokens = sum(map(self._engine.completion_tokens, list(self._engine_ids)))
        with self._lock:
            remaining = [number for number in self._unstored if number not in self._outcomes]
            release = not self._open
            snapshots = dict(self._snapshots) if release else {}
            return Entry(self.lease, dict(self._outcomes), snapshots, remaining, open_tokens, release)

    def stored(self, entry: Entry) -> None:
        with self._lock:
            for number, outcome in entry.outcomes.items():
                del self._outcomes[number], self._unstored[number]
                self._statuses[outcome.status] += 1
                self._tokens += outcome.usage.completion_tokens
                self._publisher.add(self._sources[number], outcome)

    def summary(self) -> str:
        counts = self._statuses + Counter({"handed back": len(self._unstored)})
        return f"{', '.join(f'{count} {status}' for status, count in counts.items())}; {self._tokens} tokens"

    def _fail(self, number: int, failure: Failure) -> None:
        self._end(number, Outcome.failed(failure, self._engine.info.revision, self.lease.attempt))

    def _listen(self, number: int, event: Event) -> None:
        if isinstance(event, Delta):
            if not self.released.is_set():
                self._publisher.add(self._sources[number], event)
        elif isinstance(event, Result):
            self._end(number, Outcome.generated(event, self._engine.info.revision, self.lease.attempt))
        else:
            # If the engine is gone, the job is not at fault: it is handed back as it came.
            self._end(number, event if isinstance(event, Snapshot) else None)

    def _end(self, number: int, ending: Outcome | Snapshot | None) -> None:
        with self._lock:
            self._open.remove(number)
            if isinstance(ending, Outcome):
                self._outcomes[number] = ending
            elif ending and any(ending.token_ids):
                self._snapshots[number] = ending
