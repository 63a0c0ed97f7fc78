"""`MessageBackend`, the `Backend` that sends a job's messages or text to any server with OpenAI's API."""

import asyncio
import itertools
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from engine.config import ModelInfo
from engine.core.messages import SchedulerStats
from engine.errors import EngineError, ModelError
from engine.options import Options
from engine.prompts import Prompt
from engine.results import Result, Snapshot
from worker.backends.base import Event
from worker.backends.remote.client.server_client import ServerClient
from worker.backends.remote.messages.answer import Endpoint
from worker.backends.remote.messages.dialects import DIALECTS
from worker.backends.remote.messages.job import MessageJob
from worker.backends.remote.server import Server

log = logging.getLogger(__name__)


class MessageBackend:
    """Generates through a server that renders and tokenises the prompts itself. It owns `client`, and closes it.

    `Backend` describes the methods. Its statistics count requests where an engine's count sequences.
    """

    reloading = False

    def __init__(self, client: ServerClient, server: Server, revision: str) -> None:
        self.info = ModelInfo(
            revision,
            vocab_size=0,
            context_tokens=0,
            eos_token_ids=frozenset(),
            defaults=Options(),
            max_sequences=client.most_in_flight,
            engine=server.dialect,
        )
        self.failure: EngineError | None = client.failure
        self._client = client
        self._endpoint = Endpoint(client, server, DIALECTS[server.dialect], revision)
        self._lock = threading.Lock()
        self._job_ids = itertools.count()
        self._jobs: dict[int, MessageJob] = {}
        self._in_transit: set[MessageJob] = set()  # These have not begun to run on the loop.
        self._accepted = 0
        self._prompt_tokens = 0
        self._cached_tokens = 0
        client.on_failure = self._fail

    @property
    def load(self) -> SchedulerStats:
        client = self._client
        return SchedulerStats(
            running=client.in_flight,
            waiting=client.waiting,
            accepted=self._accepted,
            steps=client.steps,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            output_tokens=client.output_tokens,
        )

    @property
    def trouble(self) -> str | None:
        return self._client.trouble

    @property
    def idle(self) -> bool:
        return not self._jobs

    @property
    def backlog(self) -> int:
        return len(self._in_transit) + self._client.waiting

    @property
    def wants_more(self) -> bool:
        return self._client.wants_more(len(self._in_transit) + self._endpoint.open_calls)

    def start(
        self,
        prompt: Prompt,
        options: Options,
        listener: Callable[[Event], None],
        resume: Snapshot | None = None,
        urgent: bool = False,
        choices: tuple[int, ...] | None = None,
    ) -> int:
        job = MessageJob(self._endpoint, prompt, options, listener, resume, urgent, choices)
        with self._lock:
            if self.failure:
                raise self.failure
            job_id = next(self._job_ids)
            self._jobs[job_id] = job
            self._in_transit.add(job)
            self._accepted += 1
            self._client.loop.call_soon_threadsafe(self._launch, job_id, job)
        return job_id

    def cancel(self, job_id: int) -> None:
        self._ask_to_stop(job_id, is_suspending=False, only_unstarted=False)

    def suspend(self, job_id: int, only_unstarted: bool = False) -> None:
        """A job that was sent counts as running even before its first token, since a provider may bill it."""
        self._ask_to_stop(job_id, is_suspending=True, only_unstarted=only_unstarted)

    def completion_tokens(self, job_id: int) -> int:
        job = self._jobs.get(job_id)
        return job.completion_tokens if job else 0

    def has_begun(self, job_id: int) -> bool:
        job = self._jobs.get(job_id)
        return job is not None and job.has_begun

    def release(self, session: str) -> None:
        """There is nothing to free, since this backend serves no sessions."""

    def reload(self, weights: str) -> None:
        raise ModelError(
            "This worker generates through another engine's server, so it cannot load other weights."
            " Restart that server with the new weights, and then the worker."
        )

    def close(self, reason: str = "The backend is closed.") -> None:
        self._record_failure(EngineError(reason))
        self._client.close()
        self._fail(EngineError(reason))

    def _ask_to_stop(self, job_id: int, is_suspending: bool, only_unstarted: bool) -> None:
        with suppress(RuntimeError):  # The loop has been closed, and the jobs have ended with it.
            self._client.loop.call_soon_threadsafe(self._stop, job_id, is_suspending, only_unstarted)

    def _record_failure(self, error: EngineError) -> EngineError:
        """The first failure is the one that is kept, and returned."""
        with self._lock:
            if self.failure is None:
                self.failure = error
            return self.failure

    # The methods below run on the client's loop, or after it has stopped.

    def _launch(self, job_id: int, job: MessageJob) -> None:
        if job_id in self._jobs:
            job.task = self._client.loop.create_task(self._run(job))
            job.task.add_done_callback(partial(self._end, job_id, job))

    async def _run(self, job: MessageJob) -> None:
        self._in_transit.discard(job)
        await job.run()

    def _stop(self, job_id: int, is_suspending: bool, only_unstarted: bool) -> None:
        job = self._jobs.get(job_id)
        if job is None or job.task is None or (only_unstarted and job.has_been_sent):
            return
        if not job.task.cancelling():
            job.is_suspending = is_suspending
            job.task.cancel()
        elif not is_suspending:
            job.is_suspending = False

    def _end(self, job_id: int, job: MessageJob, task: asyncio.Task[None]) -> None:
        self._in_transit.discard(job)
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        if isinstance(error, EngineError):
            self._fail(error)
        elif error and self.failure:
            self._fail(self.failure)
        if self._jobs.pop(job_id, None) is None:
            return
        try:
            event = job.last_event(error)
            if isinstance(event, Result):
                self._prompt_tokens += event.usage.prompt_tokens
                self._cached_tokens += event.usage.cached_tokens
            job.listener(event)
        except Exception:
            log.exception("A job's listener could not take the job's last event.")

    def _fail(self, error: EngineError) -> None:
        """End every job with the backend's failure."""
        failure = self._record_failure(error)
        self._in_transit.clear()
        for job_id in list(self._jobs):
            job = self._jobs.pop(job_id, None)
            if job is None:
                continue
            try:
                job.listener(failure)
            except Exception:
                log.exception("A job's listener could not take the job's last event.")
