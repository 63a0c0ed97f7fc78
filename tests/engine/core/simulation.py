"""Runs the scheduler against a simulated device whose next token depends on all that the cache holds."""

import zlib
from collections import defaultdict, deque

from engine.config import BLOCK_TOKENS
from engine.core.messages import Sampling, Submit
from engine.core.scheduler import Scheduler

EOS = 0


def next_token(history, seed, index):
    """Under a negative seed it mostly repeats the token five places back."""
    noise = zlib.crc32(repr((history, seed, index)).encode())
    return history[-5] if seed < 0 and len(history) >= 5 and noise % 7 else noise % 40


def job(job_id, prompt, max_tokens=4, n=1, eos=(), repeats=False, **more):
    choices = tuple((index, ()) for index in range(n))
    sampling = Sampling(1, 0, 1, -1 - job_id if repeats else job_id)
    return Submit(job_id, tuple(prompt), choices, sampling, max_tokens, frozenset(eos), **more)


def alone(spec, index):
    output = []
    while len(output) < spec.max_tokens and not spec.ending_token_ids.intersection(output):
        output.append(next_token([*spec.prompt, *output], spec.sampling.seed, index))
    return output


def size(step):
    return len(step.token_ids) + len(step.carried_slots)


class Simulation:
    def __init__(self, blocks=64, slots=8, budget=64, depth=2, free_rows=0, micro_batches=1):
        self.now = 0.0
        self.scheduler = Scheduler(
            blocks, slots, budget, lambda: self.now, free_rows=free_rows, micro_batches=micro_batches
        )
        self.budget, self.depth = budget, depth
        self.cache = [[None] * BLOCK_TOKENS for _ in range(blocks)]
        self.tables, self.last, self.seed_and_index = defaultdict(dict), {}, {}
        self.in_flight, self.steps = deque(), []
        self.outputs, self.scored, self.ended = defaultdict(list), defaultdict(list), {}

    def execute(self, step):
        assert 0 < size(step) <= self.budget
        self.seed_and_index |= {slot: (sampling.seed, index) for slot, sampling, index in step.admitted}
        self.tables |= {slot: dict(enumerate(blocks)) for slot, blocks in step.block_tables}
        for slot, place, block in zip(*[iter(step.new_blocks)] * 3, strict=True):
            self.tables[slot][place] = block
        for source, target in step.copies_before:
            self.cache[target] = list(self.cache[source])
        rows = [
            (slot, start + offset)
            for slot, start, length in zip(step.slots, step.starts, step.lengths, strict=True)
            for offset in range(length)
        ]
        carried = list(zip(step.carried_slots, step.carried_starts, strict=True))
        tokens = [*step.token_ids, *(self.last[slot] for slot in step.carried_slots)]
        for (slot, position), token in zip(rows + carried, tokens, strict=True):
            self.block(slot, position)[position % BLOCK_TOKENS] = token
        histories = [
            [self.block(slot, p)[p % BLOCK_TOKENS] for p in range(position + 1)]
            for slot, position in [rows[row] for row in step.logit_rows] + carried
        ]
        for scored in step.scored:
            self.scored[scored.job_id] += zip(histories[scored.first_row :], scored.tokens, strict=False)
        for source, target in step.copies_after:
            self.cache[target] = list(self.cache[source])
        slots = step.sample_slots + step.carried_slots
        drawn = []
        for row, slot in zip([*step.sample_rows, *range(len(step.logit_rows), len(histories))], slots, strict=True):
            self.last[slot] = next_token(histories[row], *self.seed_and_index[slot])
            drawn.append(self.last[slot])
        return drawn

    def block(self, slot, position):
        return self.cache[self.tables[slot][position // BLOCK_TOKENS]]

    def iterate(self):
        if step := self.scheduler.plan():
            self.steps.append(step)
            self.in_flight.append(self.execute(step))
        self.now += 1
        if self.in_flight and (not step or len(self.in_flight) == self.depth):
            self.scheduler.apply(self.in_flight.popleft())
        self.scheduler.expire()
        report = self.scheduler.report()
        self.load = report.load
        for job_id, index, token in report.tokens:
            assert job_id not in self.ended
            self.outputs[job_id, index].append(token)
        for ended in report.ended:
            assert self.ended.setdefault(ended.job_id, ended) is ended

    def run(self, *specs):
        for spec in specs:
            self.scheduler.submit(spec)
        for _ in range(20_000):
            self.iterate()
            if self.scheduler.idle:
                return self
        raise AssertionError("the scheduler is stuck")

    @property
    def computed(self):
        return sum(map(size, self.steps))
