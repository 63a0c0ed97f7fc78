"""Which tokens each step computes."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Literal

from engine.config import BLOCK_TOKENS
from engine.core.beams import BeamSearch
from engine.core.kv_cache_manager import KvCacheManager
from engine.core.messages import PROMPT, Abort, Ended, Note, Report, SchedulerStats, Scores, Submit
from engine.core.sequence import ScheduledJob, Sequence, compact
from engine.core.speculation import Speculator
from engine.core.step import Step, StepDraft


@lru_cache(maxsize=64)
def _one_copy(token_ids: frozenset[int]) -> frozenset[int]:
    """Which then stays in the processor's cache."""
    return token_ids


class Scheduler:
    """Spends a token budget on the oldest sequences first. There are no prefill and decode phases.

    `plan` may be called again before `apply`, which takes the steps' tokens in the order planned.
    Unless `paged`, blocks only count memory: none is found again, and a prompt is never cut.
    `free_rows` micro_batches speculation on. With several `micro_batches`, for a pipeline, no token is carried:
    a sequence sits out until its token arrives, and a step takes only its share of them.
    """

    def __init__(
        self,
        blocks: int,
        max_sequences: int,
        step_tokens: int,
        clock: Callable[[], float] = time.monotonic,
        paged: bool = True,
        free_rows: int = 0,
        micro_batches: int = 1,
    ) -> None:
        self._seats = KvCacheManager(blocks, max_sequences, clock, paged)
        self._speculator = Speculator(free_rows)
        self._step_tokens = step_tokens
        self._clock, self._paged, self._micro_batches = clock, paged, micro_batches
        self._jobs: dict[int, ScheduledJob] = {}
        self._timed: dict[int, ScheduledJob] = {}
        self._sampling: deque[list[Sequence]] = deque()  # for each step in flight
        self._tokens: list[int] = []
        self._notes: list[Note] = []
        self._ended: list[Ended] = []
        self._totals = SchedulerStats()

    @property
    def idle(self) -> bool:
        return not self._jobs and not self._sampling

    def submit(self, spec: Submit) -> None:
        search = BeamSearch(spec, spec.beams) if spec.beams else None
        job = self._jobs[spec.job_id] = ScheduledJob(
            spec, search=search, unscored=None if spec.prompt_logprobs is None else 0
        )
        self._enqueue(job, spec.choices[:1] if search else spec.choices, spec.urgent)
        self._totals.accepted += len(spec.choices)
        if not spec.choices:
            self._end(job, "finished")

    def abort(self, command: Abort) -> None:
        job = self._jobs.get(command.job_id)
        if job is None or (command.only_unstarted and job.cached_tokens is not None):
            return
        if command.index is None:
            self._end(job, "aborted")
        elif command.index in job.unfinished:
            self._finish(job.unfinished[command.index])

    def release(self, hold: str) -> None:
        self._seats.pool.end_hold(hold)

    def plan(self) -> Step | None:
        if self._sampling and self._speculator.needs_tokens(len(self._seats.running)):
            return None
        draft, preemptions = StepDraft(), self._seats.preemptions
        carried: list[Sequence] = []
        self._continue_running(draft, carried)
        if self._seats.preemptions == preemptions:
            while draft.size < self._step_tokens and (admitted := self._seats.admit(draft)):
                self._note_admission(admitted)
                self._compute(admitted, draft)
        if not draft.size:
            return None
        draft.released, self._seats.released = self._seats.released, []
        step = draft.freeze()
        self._sampling.append([self._seats.running[slot] for slot in step.sample_slots] + carried)
        self._totals.steps += 1
        self._totals.computed_tokens += draft.size
        return step

    def apply(self, token_ids: list[int], notes: Iterable[Note] = ()) -> None:
        for note in notes:
            self._take_note(note)
        news = self._tokens
        for sequence, token in self._speculator.confirm(zip(self._sampling.popleft(), token_ids, strict=True)):
            if sequence.finished:
                continue
            tokens = sequence.tokens
            tokens.append(token)
            sequence.pending -= 1
            news += sequence.job_id, sequence.index, token
            if not sequence.answered:
                sequence.answered = True
                sequence.job.note_token(self._clock())
            if token in sequence.eos_token_ids or len(tokens) == sequence.max_length:
                self._finish(sequence)

    def expire(self) -> None:
        """End the jobs that have used up their time."""
        now = self._clock()
        for job in list(self._timed.values()):
            if job.spec.timeout_s is not None and job.elapsed_s(now) >= job.spec.timeout_s:
                self._end(job, "timeout")

    def report(self, graph_steps: int = 0) -> Report:
        self._totals.output_tokens += len(self._tokens) // 3
        load = replace(
            self._totals,
            running=len(self._seats.running),
            waiting=len(self._seats.waiting),
            used_blocks=self._seats.pool.size - self._seats.pool.free,
            preemptions=self._seats.preemptions,
            graph_steps=graph_steps,
            guesses=self._speculator.tried,
            right_guesses=self._speculator.confirmed,
        )
        report = Report(tuple(self._tokens), tuple(self._ended), load, tuple(self._notes))
        self._tokens, self._ended, self._notes = [], [], []
        return report

    def _enqueue(self, job: ScheduledJob, outputs: Iterable[tuple[int, tuple[int, ...]]], urgent: bool) -> None:
        spec = job.spec
        prompt, eos = compact(spec.prompt), _one_copy(spec.eos_token_ids)
        for index, output in outputs:
            max_length = len(prompt) + (len(output) + 1 if job.search else spec.max_tokens)
            job.unfinished[index] = Sequence(job, index, prompt + compact(output), max_length, spec.job_id, eos)
        if urgent:
            self._seats.waiting.extendleft(reversed(job.unfinished.values()))
        else:
            self._seats.waiting += job.unfinished.values()

    def _take_note(self, note: Note) -> None:
        job = self._jobs.get(note.job_id)
        if job and job.search and isinstance(note, Scores) and note.choice != PROMPT:
            job.note_token(self._clock())
            job.search.add(note)
            self._finish(job.unfinished[note.choice])
        elif job:
            self._notes.append(note)

    def _continue_running(self, draft: StepDraft, carried: list[Sequence]) -> None:
        budget, share = self._step_tokens, -(-len(self._seats.running) // self._micro_batches)
        for sequence in list(self._seats.running.values()):
            if not budget or sequence.slot < 0:
                break
            computed = sequence.computed
            if not sequence.pending:
                if len(draft.slots) < share and self._seats.make_room(sequence, draft):
                    self._compute(sequence, draft)
                    budget = self._step_tokens - draft.size
            elif self._micro_batches > 1:
                continue
            elif computed + 1 < sequence.max_length and (
                computed % BLOCK_TOKENS or self._seats.make_room(sequence, draft)
            ):
                carried.append(sequence)
                draft.carried_slots.append(sequence.slot)
                draft.carried_starts.append(computed)
                sequence.computed = computed + 1
                sequence.pending += 1
                budget -= 1

    def _compute(self, sequence: Sequence, draft: StepDraft) -> None:
        """Add as many of the sequence's known tokens as fit, and sample if they are its last."""
        start, job = sequence.computed, sequence.job
        room = self._step_tokens - draft.size if self._paged else len(sequence.tokens)
        sequence.computed = min(len(sequence.tokens), start + room)
        tokens = sequence.tokens[start : sequence.computed]
        if len(tokens) == 1 and sequence.computed == len(sequence.tokens) and self._speculate(sequence, draft, room):
            return
        draft.add_tokens(sequence.slot, start, tokens)
        if self._paged:
            self._seats.pool.publish(sequence)
        if job.unscored is not None and job.unscored < sequence.computed:
            draft.add_scores(job.spec, job.unscored, sequence.computed)
            job.unscored = sequence.computed if sequence.computed < len(job.spec.prompt) else None
        if sequence.computed == len(sequence.tokens):
            draft.add_logits()
            for sampled in (sequence,) if sequence.has_output else (sequence, *self._seats.fork(sequence, draft)):
                draft.add_sample(sampled.slot)
                sampled.pending += 1

    def _speculate(self, sequence: Sequence, draft: StepDraft, room: int) -> bool:
        """Compute the sequence's last token and guesses after it, if there are any."""
        others = len(self._seats.running)
        if self._sampling or not sequence.has_output:
            return False
        if not (guesses := self._speculator.guess(sequence, others, room - others)):
            return False
        draft.add_guessing(sequence.slot, sequence.computed - 1, sequence.tokens[-1:] + guesses)
        self._seats.pool.publish(sequence)
        sequence.pending += 1
        return True

    def _note_admission(self, sequence: Sequence) -> None:
        job = sequence.job
        if job.cached_tokens is None:
            job.cached_tokens = min(sequence.computed, len(job.spec.prompt))
            self._totals.prompt_tokens += len(job.spec.prompt)
            self._totals.cached_tokens += job.cached_tokens
            if job.spec.timeout_s is not None:
                self._timed[job.spec.job_id] = job

    def _finish(self, sequence: Sequence) -> None:
        self._seats.remove(sequence)
        job = sequence.job
        if job.unfinished:
            return
        if job.search and (beams := job.search.advance()):
            self._enqueue(job, beams, urgent=True)
        else:
            self._end(job, "finished")

    def _end(self, job: ScheduledJob, cause: Literal["finished", "timeout", "aborted"]) -> None:
        for sequence in list(job.unfinished.values()):
            self._seats.remove(sequence)
        if job.search:
            self._tokens += job.search.flat_tokens(complete=cause == "finished")
        job_id = job.spec.job_id
        del self._jobs[job_id]
        self._timed.pop(job_id, None)
        elapsed_s = job.elapsed_s(self._clock())
        self._ended.append(Ended(job_id, cause, elapsed_s, job.cached_tokens or 0, job.time_to_first_token_s))
