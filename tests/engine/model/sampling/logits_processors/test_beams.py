"""Beam search gives the beams of `transformers.generate`."""

from engine import Engine
from engine.kernels.cpu.tiles import WIDE
from engine.model.paged.runner import PagedRunner
from tests.models import Oracle, handed_back

ENDS = list(range(1, 14))  # So that beams end at unlike lengths.
SEARCHES = [
    {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 21},
    {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 20, "eos_token_id": ENDS, "length_penalty": 0.0},
    {"num_beams": 5, "num_return_sequences": 5, "max_new_tokens": 20, "eos_token_id": ENDS, "length_penalty": 2.0},
    {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 20, "eos_token_id": ENDS, "early_stopping": True},
    {"num_beams": 2, "max_new_tokens": 20, "eos_token_id": ENDS, "early_stopping": "never"},
    {"num_beams": 3, "max_length": 40, "eos_token_id": ENDS, "min_new_tokens": 9, "repetition_penalty": 1.5},
]


def check_searches(engine, oracle):
    jobs = [(list(range(20, 23 + 5 * i)), options) for i, options in enumerate(SEARCHES)]
    handles = [engine.submit(prompt, **options) for prompt, options in jobs]
    for (prompt, options), handle in zip(jobs, handles, strict=True):
        assert [choice.token_ids for choice in handle.result().choices] == oracle.beams(prompt, **options), options


def test_beams_are_those_of_transformers_beside_other_jobs(engine, oracle):
    sampled = engine.submit("Hi", n=3, max_tokens=50)
    check_searches(engine, oracle)
    assert len({choice.token_ids for choice in sampled.result().choices}) == 3


def test_a_search_wider_than_the_batch_and_the_cache_gives_the_same(tiny):
    block_bytes = 2048 + 256 * WIDE  # Values are padded to the processor's vectors.
    with Engine(tiny, in_process=True, device="cpu", max_sequences=2, kv_cache_bytes=3 * block_bytes) as engine:
        assert engine.info.cache_blocks == 3
        check_searches(engine, Oracle(tiny))


def test_a_beam_computes_one_token_a_step(tiny, monkeypatch):
    with Engine(tiny, in_process=True, device="cpu") as engine:
        lengths, forward = [], PagedRunner.forward
        monkeypatch.setattr(
            PagedRunner, "forward", lambda self, step: lengths.extend(step.lengths) or forward(self, step)
        )
        engine.submit(list(range(2, 23)), num_beams=4, max_tokens=30, ignore_eos=True).result()
    assert lengths == [21] + [1] * 4 * 29


def test_a_search_that_times_out_keeps_its_best_beginning_and_one_handed_back_starts_over(engine):
    cut = engine.submit("Hi", num_beams=2, max_tokens=9000, ignore_eos=True, timeout_s=0.5).result()
    assert cut.finish_reason == "timeout" and cut.choices[0].token_ids
    options = {"num_beams": 2, "max_tokens": 6}
    assert handed_back(engine, "Hi", options, so_far=(4, 4)).choices == engine.submit("Hi", **options).result().choices
