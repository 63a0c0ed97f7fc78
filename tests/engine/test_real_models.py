"""Greedy output equals `transformers.generate` on real weights."""

import pytest
from transformers import AutoTokenizer

from engine import Engine
from tests.engine.arrival import arriving_together
from tests.models import GPT2, SMOL, Oracle

STORY = "The keeper of the lighthouse climbed the stairs each night, counted the ships, and wrote them down. " * 2
JOBS = [
    ("Once upon a time", 40),
    (STORY + "One night", 36),
    (STORY + "In winter the", 20),
    ("def add(a, b):", 48),
    ("日本の首都は", 24),
    ("Q: What is 7 times 8?\nA:", 33),
]
BLOCK_BYTES = {SMOL: 16 * 30 * 2 * 192 * 4, GPT2: 16 * 6 * 2 * 768 * 4}


@pytest.fixture(scope="module", params=[SMOL, GPT2])
def model(request):
    tokenizer = AutoTokenizer.from_pretrained(request.param)
    jobs = [(text, tokenizer.encode(text), count) for text, count in JOBS]
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": "Say hello."}]
        jobs.append((chat, tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"], 40))
    return request.param, Oracle(request.param), jobs


def check(engine, oracle, jobs):
    with arriving_together(engine):
        handles = [engine.submit(prompt, max_tokens=count, temperature=0) for prompt, _, count in jobs]
    for (_, ids, count), handle in zip(jobs, handles, strict=True):
        oracle.check(ids, handle.result().choices[0].token_ids, count)


def test_alone(model):
    name, oracle, jobs = model
    with Engine(name, in_process=True, device="cpu") as engine:
        assert engine.info.kernels == "cpu"
        for job in jobs:
            check(engine, oracle, [job])


def test_in_a_mixed_batch(model):
    name, oracle, jobs = model
    with Engine(name, in_process=True, device="cpu", step_tokens=32) as engine:
        sampled = engine.submit(STORY, n=3, temperature=1, top_p=0.9, max_tokens=30, seed=1)
        check(engine, oracle, jobs)
        assert len({choice.text for choice in sampled.result().choices}) == 3


def test_with_a_cache_so_small_that_it_preempts(model):
    name, oracle, jobs = model
    with Engine(name, in_process=True, device="cpu", kv_cache_bytes=6 * BLOCK_BYTES[name]) as engine:
        assert engine.info.cache_blocks == 6
        check(engine, oracle, sorted(jobs, key=lambda job: len(job[1])))  # Short prompts start together, then grow.
        assert engine.load.preemptions > 0


@pytest.mark.parametrize("model", [SMOL], indirect=True)
def test_in_two_stages(model):
    name, oracle, jobs = model
    with Engine(name, device="cpu", stages=2) as engine:
        assert max(engine.info.stage_weights) < 0.65 * oracle.model.num_parameters()
        check(engine, oracle, jobs)


def test_a_stop_string_inside_a_token_is_never_streamed():
    with Engine(SMOL, in_process=True, device="cpu") as engine:
        whole = engine.submit("The capital of France is", temperature=0, max_tokens=8).result().text
        *deltas, cut = engine.submit("The capital of France is", temperature=0, stop="ari").events()
    assert "".join(delta.text for delta in deltas) == cut.text == whole[: whole.index("ari")]
