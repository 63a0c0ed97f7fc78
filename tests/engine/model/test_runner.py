"""Buckets, padding and running out of memory, none of which needs CUDA."""

import numpy as np
import pytest
import torch

from engine import Engine, EngineError
from engine.config import EngineConfig
from engine.core.step import StepDraft
from engine.model.graphs import Graphs, bucket_sizes
from engine.model.loading import load_runner
from engine.model.memory import worst_step
from engine.model.network import Network
from engine.model.runner import Limits
from engine.model.spans import plan_spans

SETTINGS = {"device": "cpu", "max_sequences": 8, "step_tokens": 100, "kv_cache_bytes": 1 << 20}


def generate(engine):
    handles = [engine.submit("stem " * 8 + "x" * i, n=1 + i % 3, seed=i, max_tokens=9 + i) for i in range(12)]
    return [handle.result().choices for handle in handles]


@pytest.fixture(scope="module")
def expected(tiny):
    with Engine(tiny, in_process=True, **SETTINGS) as engine:
        return generate(engine)


def test_a_step_takes_the_smallest_bucket_and_little_of_it_is_padding():
    graphs, sizes = Graphs(5000, lambda size: None, torch.zeros, torch.device("cpu")), bucket_sizes(5000)
    for tokens in range(1, 5001):
        assert graphs.fit(tokens) == min(size for size in sizes if size >= tokens) < max(tokens + 16, tokens * 1.125)


def test_padded_buckets_give_the_same_tokens(tiny, expected):
    with Engine(tiny, in_process=True, graphs=True, **SETTINGS) as engine:
        assert generate(engine) == expected
        assert engine.load.graph_steps == engine.load.steps > 0


def test_padding_changes_no_state(tiny):
    runner, _ = load_runner(EngineConfig(tiny, graphs=True, **SETTINGS))
    draft = StepDraft(new_blocks=[1, 0, 3, 1, 1, 5])
    draft.add_tokens(1, 0, [7] * 17)
    runner.forward(draft.freeze())
    for pages in runner.cache.layers.values():
        written = pages.values.any(-1).any(1).nonzero().tolist()
        assert written == [[3, offset] for offset in range(16)] + [[5, 0]]


def test_wrong_graphs_are_found_at_load_and_left_out(tiny, expected, monkeypatch):
    monkeypatch.setattr(Graphs, "replay", lambda self, size: self._output[:size])
    with Engine(tiny, in_process=True, graphs=True, **SETTINGS) as engine:
        assert (engine.info.kernels, engine.info.graphs) == ("cpu", False)
        assert "GRAPHS ARE OFF" in engine.info.warnings[0]
        assert generate(engine) == expected


def run_out_of_memory(monkeypatch, method, above):
    right = getattr(Network, method)

    def limited(self, rows, *more):
        result = right(self, rows, *more)  # So that the failed attempt has written to the cache.
        if len(rows) > above:
            raise torch.OutOfMemoryError
        return result

    monkeypatch.setattr(Network, method, limited)


def test_running_out_of_memory_shrinks_the_step_and_fails_no_job(tiny, expected, monkeypatch, caplog):
    with Engine(tiny, in_process=True, **SETTINGS) as engine:
        run_out_of_memory(monkeypatch, "hidden_states", above=7)
        run_out_of_memory(monkeypatch, "logits", above=2)
        assert generate(engine) == expected
        assert "Out of memory" in caplog.text


def test_without_memory_for_one_token_the_engine_ends(tiny, monkeypatch):
    with Engine(tiny, in_process=True, **SETTINGS) as engine:
        run_out_of_memory(monkeypatch, "hidden_states", above=0)
        with pytest.raises(EngineError, match="OutOfMemory"):
            generate(engine)


def test_the_warm_ups_worst_step_fills_both_limits_and_runs(tiny):
    runner, _ = load_runner(EngineConfig(tiny, **SETTINGS))
    step = worst_step(Limits(8, 100, 40))
    assert (len(step.token_ids), max(step.lengths)) == (100, 40)
    assert len(runner.sample(step, runner.forward(step))()[0]) == 8


@pytest.mark.parametrize(("choices", "groups", "shared_blocks"), [(2, 1, 10), (8, 8, 14)])
def test_sequences_group_by_the_longest_prefix_that_many_share(choices, groups, shared_blocks):
    slots = np.arange(64)
    table = 1000 + np.arange(64 * 16).reshape(64, 16)
    table[:, :10] = np.arange(10)  # a system prompt
    table[:, 10:14] = 100 + slots[:, None] // choices * 4 + np.arange(4)  # each job's question
    plan = plan_spans(np.arange(65), slots, np.full(64, 15 * 16), table)
    assert len(plan.prefixes) == groups
    assert set(plan.prefixes[:, 3]) == set(plan.singles[:, 3]) == {shared_blocks * 16}
