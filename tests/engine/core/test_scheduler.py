"""The scheduler against a simulated device whose next token depends on all that the cache holds."""

import random
import zlib
from collections import defaultdict, deque

import pytest

from engine.config import BLOCK_TOKENS
from engine.core.messages import Abort, Sampling, Submit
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
    while len(output) < spec.max_tokens and not spec.eos_token_ids.intersection(output):
        output.append(next_token([*spec.prompt, *output], spec.sampling.seed, index))
    return output


def size(step):
    return len(step.token_ids) + len(step.carried_slots)


class Rig:
    def __init__(self, blocks=64, slots=8, budget=64, depth=2, free_rows=0, micro_batches=1):
        self.now = 0.0
        self.scheduler = Scheduler(
            blocks, slots, budget, lambda: self.now, free_rows=free_rows, micro_batches=micro_batches
        )
        self.budget, self.depth = budget, depth
        self.cache = [[None] * BLOCK_TOKENS for _ in range(blocks)]
        self.tables, self.last, self.owner = defaultdict(dict), {}, {}
        self.in_flight, self.steps = deque(), []
        self.outputs, self.scored, self.ended = defaultdict(list), defaultdict(list), {}

    def execute(self, step):
        assert 0 < size(step) <= self.budget
        self.owner |= {slot: (sampling.seed, index) for slot, sampling, index in step.admitted}
        self.tables |= {slot: dict(enumerate(blocks)) for slot, blocks in step.block_tables}
        for slot, place, block in zip(*[iter(step.new_blocks)] * 3, strict=True):
            self.tables[slot][place] = block
        for source, target in step.restores:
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
        for source, target in step.copies:
            self.cache[target] = list(self.cache[source])
        slots = step.sample_slots + step.carried_slots
        drawn = []
        for row, slot in zip([*step.sample_rows, *range(len(step.logit_rows), len(histories))], slots, strict=True):
            self.last[slot] = next_token(histories[row], *self.owner[slot])
            drawn.append(self.last[slot])
        return drawn

    def block(self, slot, position):
        return self.cache[self.tables[slot][position // BLOCK_TOKENS]]

    def turn(self):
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
            self.turn()
            if self.scheduler.idle:
                return self
        raise AssertionError("the scheduler is stuck")

    @property
    def computed(self):
        return sum(map(size, self.steps))


@pytest.mark.parametrize("seed", range(250))
def test_any_mix_gives_each_choice_the_tokens_it_gets_alone(seed):
    rng = random.Random(seed)
    limits = rng.choice([8, 11, 20, 200]), rng.choice([1, 3, 16]), rng.choice([1, 7, 16, 100]), rng.choice([1, 2, 4])
    rig = Rig(*limits, **rng.choice([{}, {}, {"free_rows": 1}, {"free_rows": 50}, {"micro_batches": limits[-1]}]))
    stems = [[rng.randrange(1, 40) for _ in range(64)] for _ in range(2)]
    specs, aborted = [], set()
    for job_id in range(20):
        prompt = rng.choice(stems)[: rng.choice([1, 15, 16, 32, 50])] + [job_id + 1] * rng.choice([0, 0, 1, 14])
        more = {"keeps_tail": rng.random() < 0.5, "prompt_logprobs": rng.choice([None, None, 0])}
        n, eos = rng.choice([1, 1, 2, 5]), rng.choice([(), (EOS,)])
        specs.append(job(job_id, prompt, rng.randint(1, 64), n, eos, rng.random() < 0.6, **more))
        rig.scheduler.submit(specs[-1])
        for _ in range(rng.choice([0, 0, 1, 9])):
            rig.turn()
        if rng.random() < 0.2:
            victim = rng.randrange(job_id + 1)
            aborted.add(victim)
            rig.scheduler.abort(Abort(victim, rng.choice([None, 0])))
    rig.run()
    for spec in specs:
        for index, _ in spec.choices:
            output, expected = rig.outputs[spec.job_id, index], alone(spec, index)
            assert output == (expected[: len(output)] if spec.job_id in aborted else expected)
        if spec.prompt_logprobs is not None and spec.job_id not in aborted:
            assert rig.scored[spec.job_id] == [(list(spec.prompt[:i]), t) for i, t in enumerate(spec.prompt)][1:]
    assert len(rig.ended) == len(specs)
    assert (rig.load.used_blocks, rig.load.running, rig.load.waiting) == (0, 0, 0)


def test_speculation_saves_steps_on_repeated_text():
    spec = job(1, range(1, 9), 300, repeats=True)
    rig = Rig(free_rows=6).run(spec)
    assert rig.outputs[1, 0] == alone(spec, 0)
    assert len(rig.steps) == 300 - rig.load.right_guesses < 200


def test_speculation_stops_when_guesses_fail_or_the_batch_is_full():
    noise = Rig(blocks=200, free_rows=6).run(job(1, range(1, 9), 3000))
    assert 0 < noise.load.guesses < 200
    full = Rig(slots=5, free_rows=1).run(job(1, range(1, 9), 60, n=5, repeats=True))
    assert full.load.guesses == 0


def test_a_pipelines_steps_hold_equal_shares_of_different_sequences():
    rig = Rig(depth=3, micro_batches=3).run(job(1, [5, 6], max_tokens=9, n=6))
    assert not any(step.carried_slots for step in rig.steps)
    assert [step.slots for step in rig.steps[1:7]] == [(0, 1), (2, 3), (4, 5)] * 2


def test_a_step_is_planned_before_the_last_ones_tokens_arrive():
    rig = Rig().run(job(1, [5, 6], max_tokens=3))
    assert [(step.token_ids, step.carried_starts) for step in rig.steps] == [((5, 6), ()), ((), (2,)), ((), (3,))]


def test_a_long_prompt_is_cut_up_and_shares_steps_with_running_sequences():
    rig = Rig(budget=16).run(job(1, [1], max_tokens=9), job(2, range(40), max_tokens=1))
    assert [(step.lengths, len(step.carried_slots)) for step in rig.steps[:3]] == [((1, 15), 0), ((15,), 1), ((10,), 1)]


def test_a_prefix_is_computed_once_even_within_one_step():
    rig = Rig().run(*(job(i, [*range(32), 99 + i], max_tokens=1) for i in range(3)))
    assert [step.lengths for step in rig.steps] == [(33, 1, 1)]
    assert [rig.ended[i].cached_tokens for i in range(3)] == [0, 32, 32]


def test_choices_fork_from_one_computed_prompt():
    assert Rig().run(job(1, range(21), max_tokens=2, n=5)).computed == 21 + 5


def test_a_kept_tail_is_not_computed_again():
    first = job(1, range(21), max_tokens=4, keeps_tail=True)
    rig = Rig().run(first).run(job(2, [*first.prompt, *alone(first, 0), 7], keeps_tail=True))
    assert rig.ended[2].cached_tokens == 24


def test_more_choices_than_slots_are_admitted_in_waves():
    rig = Rig(slots=4).run(job(1, range(33), max_tokens=1, n=12))
    assert [len(step.sample_slots) for step in rig.steps] == [4, 4, 4]
    assert rig.computed == 33 + 1 + 1


def test_admission_ignores_max_tokens_and_the_newest_is_preempted():
    specs = [job(i, [i], max_tokens=60) for i in (1, 2)]
    rig = Rig(blocks=5).run(*specs)
    assert len(rig.steps[0].slots) == 2
    assert rig.load.preemptions >= 1
    assert list(rig.ended) == [1, 2]
    assert rig.outputs[2, 0] == alone(specs[1], 0)


def test_a_timeout_keeps_the_tokens_so_far_and_ignores_time_in_the_queue():
    rig = Rig(slots=1).run(job(1, [1], 30), job(2, [2], 3, timeout_s=6), job(3, [3], 30, timeout_s=6))
    assert [rig.ended[i].cause for i in (1, 2, 3)] == ["finished", "finished", "timeout"]
    assert 0 < len(rig.outputs[3, 0]) <= 6
    assert rig.ended[2].time_to_first_token_s == 2


def test_time_spent_preempted_does_not_count():
    rig = Rig(blocks=5).run(job(1, [1], 75), job(2, [2], 60, timeout_s=70))
    assert rig.now > 90
    assert rig.ended[2].cause == "finished"


def test_time_from_before_a_hand_back_counts():
    assert Rig().run(job(1, [1], 8, timeout_s=20, elapsed_s=18)).ended[1].cause == "timeout"
