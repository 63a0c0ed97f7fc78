"""The engine's front: takes prompts, and turns the step loop's tokens into events."""

import itertools
import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

from engine.config import EngineConfig, ModelInfo
from engine.core.messages import Abort, Refusal, Release, ReloadWeights, Report, SchedulerStats, Submit
from engine.errors import EngineError, ModelError
from engine.handle import Handle
from engine.link import LoopLink
from engine.options import Options, parse_options
from engine.prompts import Chat, Prompt, Turns, parse_prompt
from engine.results import Snapshot
from engine.text.dialogue import Dialogue
from engine.text.generation import Generation, Listener
from engine.text.request import resolve
from engine.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class Engine:
    """Generates with one model on one device. Any thread may call it.

    `settings` are the fields of `EngineConfig`. The step loop has its own process, or with `in_process` a thread.
    """

    def __init__(self, model: str, *, in_process: bool = False, **settings: Any) -> None:
        self.config = EngineConfig(str(model), **settings)
        self._link = LoopLink(self.config, in_process)
        try:
            self._adopt(self._load(in_process))
        except BaseException:
            self._link.close()
            raise
        self.failure: EngineError | None = None
        self._job_ids = itertools.count()
        self._jobs: dict[int, Generation] = {}
        self._lock = threading.Condition()
        self.reloading = False
        self._answer: ModelInfo | Refusal | None = None
        self._reader = threading.Thread(target=self._read_forever, name="engine-reader", daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def pid(self) -> int:
        """The process of the step loop."""
        return self._link.pid

    @property
    def idle(self) -> bool:
        return not self._jobs

    @property
    def backlog(self) -> int:
        """Sequences that were submitted and are not in the batch."""
        load = self.load
        return load.waiting + self._submitted - load.accepted

    @property
    def wants_more(self) -> bool:
        """Whether so few sequences wait that the batch could run short."""
        return self.backlog <= self.info.max_sequences // 8

    def submit(self, prompt: str | list[int] | list[dict[str, Any]] | tuple[int, ...] | Chat, **options: Any) -> Handle:
        """Start a job from text, token ids or chat messages. Raises RequestError if it cannot be served."""
        return Handle(partial(self.start, parse_prompt(prompt), parse_options(options)), self.cancel)

    def start(
        self,
        prompt: Prompt,
        options: Options,
        listener: Listener,
        resume: Snapshot | None = None,
        urgent: bool = False,
        choices: tuple[int, ...] | None = None,
    ) -> int:
        """Start a job that reports to `listener`, and return its id. Other weights' snapshots are ignored.

        With `choices` it generates only those, as they would be among all `n`.
        """
        info = self.info
        resolved = partial(resolve, next(self._job_ids), given=options, tokenizer=self._tokenizer, model=info)
        if resume and resume.revision != info.revision:
            resume = None
        job: Generation
        if isinstance(prompt, Turns):
            job = Dialogue(prompt, resolved, self._tokenizer, listener, resume)
        else:
            request = resolved(prompt)
            if choices:
                request = replace(request, spec=replace(request.spec, choices=tuple((index, ()) for index in choices)))
            job = Generation(request, self._tokenizer, listener, resume)
        with self._lock:
            self._await(lambda: not self.reloading)
            if self.info is info:
                self._jobs[job.spec.job_id] = job
                self._send(replace(job.spec, urgent=True) if urgent else job.spec)
                return job.spec.job_id
        return self.start(prompt, options, listener, resume, urgent, choices)

    def reload(self, weights: str) -> None:
        """Let the jobs end, then take a checkpoint of the same shape. New jobs wait meanwhile.

        After a ModelError the old weights go on serving, unless `failure` is set.
        """
        with self._lock:
            self._await(lambda: not self.reloading)
            self.reloading, self._answer = True, None
            try:
                self._await(lambda: not self._jobs)
                self._link.send(ReloadWeights(str(weights)))
                self._await(lambda: self._answer is not None)
            finally:
                self.reloading = False
                self._lock.notify_all()
            if isinstance(answer := self._answer, Refusal):
                raise ModelError(answer.cause)

    def cancel(self, job_id: int) -> None:
        if job := self._jobs.get(job_id):
            job.suspending, job.aborting = False, True
            self._link.send(Abort(job_id))

    def suspend(self, job_id: int, only_unstarted: bool = False) -> None:
        """End the job with a `Suspended` from which it can be resumed, unless it finishes first."""
        if job := self._jobs.get(job_id):
            job.suspending, job.aborting = True, job.aborting or not only_unstarted
            self._link.send(Abort(job_id, only_unstarted=only_unstarted))

    def release(self, session: str) -> None:
        """Free the blocks that a session's last step left."""
        self._link.send(Release(session))

    def completion_tokens(self, job_id: int) -> int:
        """The tokens so far of a job that has not ended; otherwise 0."""
        job = self._jobs.get(job_id)
        return job.completion_tokens if job else 0

    def has_begun(self, job_id: int) -> bool:
        """Whether a job that has not ended has had a token from this engine."""
        job = self._jobs.get(job_id)
        return bool(job and job.completion_tokens > job.resumed_tokens)

    def close(self, reason: str = "The engine is closed.") -> None:
        """End the step loop. Jobs that have not ended raise EngineError."""
        with self._lock:
            self.failure = self.failure or EngineError(reason)
            self._lock.notify_all()
        self._link.close()
        self._reader.join()

    def _load(self, in_process: bool) -> ModelInfo:
        """Load the tokenizer, and wait for the step loop to load the model."""
        if in_process:
            # One after the other, because two threads that import a checkpoint's modules at once can break each other.
            info = self._link.wait_until_loaded()
            self._tokenizer = Tokenizer(self.config)
            return info
        try:
            self._tokenizer = Tokenizer(self.config)
        except EngineError:
            self._link.wait_until_loaded()  # If the model is at fault, the loop knows more.
            raise
        return self._link.wait_until_loaded()

    def _await(self, condition: Callable[[], bool]) -> None:
        self._lock.wait_for(lambda: self.failure or condition())
        if self.failure:
            raise self.failure

    def _read_forever(self) -> None:
        try:
            while True:
                if isinstance(message := self._link.receive(), Report):
                    self._dispatch(message)
                else:
                    self._take_answer(message)
                if self.reloading:
                    with self._lock:
                        self._lock.notify_all()
        except EngineError as error:
            failure = error
        except Exception as error:
            log.exception("Cannot handle the step loop's report")
            failure = EngineError(f"The engine failed with {type(error).__name__}.")
        with self._lock:
            self.failure = self.failure or failure
            self._lock.notify_all()
        while self._jobs:
            self._jobs.popitem()[1].listener(self.failure)

    def _adopt(self, info: ModelInfo) -> None:
        self.info: ModelInfo = replace(info, template=self._tokenizer.template_digest)
        self.load, self._submitted = SchedulerStats(), 0
        for warning in info.warnings:
            log.warning(warning)

    def _take_answer(self, answer: ModelInfo | Refusal) -> None:
        if isinstance(answer, ModelInfo):
            self._adopt(answer)
        self._answer = answer

    def _dispatch(self, report: Report) -> None:
        self.load = report.load
        for note in report.notes:
            if self._jobs[note.job_id].note(note):
                self._link.send(Abort(note.job_id))
        for job_id, index, token in report.tokens:
            if self._jobs[job_id].add(index, token):
                self._link.send(Abort(job_id, index))
        for ended in report.ended:
            job = self._jobs[ended.job_id]
            if not (next_turn := job.end(ended, self.info.revision)):
                del self._jobs[ended.job_id]
                continue
            with self._lock:
                self._send(next_turn)
            if job.aborting:  # The loop may have had the order between two turns, when it knew no such job.
                self._link.send(Abort(ended.job_id))

    def _send(self, spec: Submit) -> None:
        self._submitted += len(spec.choices)
        self._link.send(spec)
