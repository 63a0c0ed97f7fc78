"""Models with windows or states give transformers' tokens while their layers take turns in a small pool."""

import random

import pytest

from engine import Engine
from engine.config import EngineConfig
from engine.core.scheduler import Scheduler
from engine.model.loading.loader import load_runner
from tests.engine.arrival import arriving_together
from tests.engine.core.simulation import job
from tests.engine.model.test_families import GEMMA4, MIXED, WINDOW
from tests.engine.model.test_hybrids import save_hybrid
from tests.models import VOCAB, Oracle, save_tiny

SHOTS = random.Random(0).choices(range(2, VOCAB), k=64)
BLOCK_BYTES = 16 * 2 * 32 * 4 * 2
OVERLAID = GEMMA4 | {"head_dim": 32, "global_head_dim": 64}  # A page of the one kind is two of the other.
MODELS = {
    "gemma4": ("gemma4_text", OVERLAID, {"graphs": True}),
    "gemma4 without tuned kernels": ("gemma4_text", OVERLAID, {"kernels": "reference"}),
    "mistral": ("mistral", WINDOW, {}),
    "qwen3_5": ("qwen3_5_text", None, {"graphs": True}),
}


@pytest.mark.parametrize("name", MODELS)
def test_prefixes_forks_beams_and_preemption_change_no_token(name, tmp_path, monkeypatch):
    kind, changes, settings = MODELS[name]
    model = save_tiny(tmp_path, kind, **changes) if changes else save_hybrid(tmp_path, kind)
    oracle = Oracle(model)
    monkeypatch.setattr(
        "engine.model.loading.runners.paged_loader.paged_blocks",
        lambda _, cache, __: 2 * cache.layout.blocks_needed(120),
    )
    with Engine(model, in_process=True, device="cpu", step_tokens=40, strict=True, **settings) as engine:
        assert engine.info.path == "paged"
        prompts = [SHOTS + [token] * 3 * token for token in range(2, 6)]
        with arriving_together(engine):
            handles = [engine.submit(prompt, max_tokens=30, temperature=0, n=3) for prompt in prompts]
        results = [handle.result() for handle in handles]
        assert max(result.usage.cached_tokens for result in results) >= 48
        assert engine.load.preemptions or kind != "gemma4_text"  # The others hardly grow past their prompts.
        beams = {"num_beams": 2, "num_return_sequences": 2, "max_new_tokens": 20}
        searched = engine.submit(SHOTS[:30], **beams).result()
    for prompt, result in zip(prompts, results, strict=True):
        for choice in result.choices:
            oracle.check(prompt, choice.token_ids, 30)
    assert [choice.token_ids for choice in searched.choices] == oracle.beams(SHOTS[:30], **beams)


def test_windows_let_a_longer_sequence_fit_the_same_memory(tmp_path):
    model = save_tiny(tmp_path, "gemma3_text", **MIXED, head_dim=32)
    runner, info = load_runner(EngineConfig(model, device="cpu", kernels="reference", kv_cache_bytes=100 * BLOCK_BYTES))
    assert (info.cache_layout.windows, runner.cache.block_bytes) == ((None, 12), BLOCK_BYTES)
    assert info.context_tokens == 96 * 16


def test_a_layer_that_attends_twice_has_two_caches(tmp_path):
    model = save_tiny(tmp_path, "diffllama")
    runner, info = load_runner(EngineConfig(model, device="cpu", kernels="reference", kv_cache_bytes=1 << 20))
    assert (info.path, len(runner.cache.layers)) == ("paged", 4)


def test_a_block_that_held_a_state_is_cleared_for_keys_and_values_and_drafts_are_refused_by_name(tmp_path):
    settings = {"device": "cpu", "kernels": "reference", "kv_cache_bytes": 1 << 20, "speculate": True}
    runner, info = load_runner(EngineConfig(save_hybrid(tmp_path, "lfm2"), **settings))
    assert info.free_rows == 0
    assert any("Speculative decoding is off" in warning for warning in info.warnings)
    for region in runner.cache._regions:
        region.fill_(-1)  # These bits are NaN.
    scheduler = Scheduler(info.cache_blocks, 1, 16, layout=info.cache_layout)
    scheduler.submit(job(0, [5, 6, 7]))
    step = scheduler.plan()
    assert runner.forward(step).states.isfinite().all()
    ((_, (block,)),) = step.block_tables
    assert runner.cache.layers[1].values[block * runner.cache.plan.page_strides[0]].isfinite().all()
