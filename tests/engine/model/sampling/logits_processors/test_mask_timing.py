"""The timing of masks finds a job whose masks are slow, at little cost to all others."""

import pytest

from engine.model.sampling.logits_processors import mask_timing
from engine.model.sampling.logits_processors.mask_timing import MaskCost, MaskFiller, MaskRequest
from tests.engine.fake_time import FakeTime

THREADS = 16


@pytest.fixture
def clock(monkeypatch):
    """In these tests, a matcher is the number of seconds that its mask takes."""
    clock = FakeTime()

    def fill_one(seconds, masks, row):
        clock.seconds += seconds

    def fill_in_parallel(pool, matchers_and_rows, masks):
        all_seconds = [seconds for seconds, _ in matchers_and_rows]
        clock.seconds += max(*all_seconds, sum(all_seconds) / THREADS)

    monkeypatch.setattr(mask_timing, "time", clock)
    monkeypatch.setattr(mask_timing, "fill_next_token_bitmask", fill_one)
    monkeypatch.setattr(mask_timing, "fill_next_token_bitmask_par", fill_in_parallel)
    return clock


@pytest.mark.parametrize(("cycle", "fails"), [([0.06] + [0.001] * 9, False), ([0.25], True), ([0.25, 0.001], True)])
def test_a_long_job_fails_only_if_its_masks_are_slow_on_average(clock, cycle, fails):
    filler = MaskFiller()
    cost = MaskCost()
    for seconds in cycle * 500:
        filler.fill([MaskRequest(seconds, 0, cost)], None)
    assert cost.is_over_limit == fails


def test_a_large_batch_of_quick_masks_is_seldom_timed(clock):
    filler = MaskFiller()
    requests = [MaskRequest(0.001, row, MaskCost()) for row in range(512)]
    for _ in range(400):
        filler.fill(requests, None)
    assert clock.seconds < 1.2 * 400 * 0.512 / THREADS
