"""Tiny random models of each family give the tokens of `transformers.generate`, on the runner that suits them."""

import random

import pytest

from engine import Engine
from tests.engine.arrival import arriving_together
from tests.models import VOCAB, Oracle, save_tiny

WINDOW = {"sliding_window": 12}
MIXED = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
FULL_HEADS = {"num_key_value_heads": ..., "head_dim": ..., "max_position_embeddings": 256}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "use_sliding_window": True}
GRANITE = {"residual_multiplier": 0.22, "attention_multiplier": 0.3, "embedding_multiplier": 3.0, "logits_scaling": 2.0}
GEMMA4 = {
    **WINDOW,
    "layer_types": 2 * MIXED["layer_types"],
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCAB,
}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 100.0}
PHI_LONG = {"max_position_embeddings": 128, "original_max_position_embeddings": 32, "rope_parameters": LONG_ROPE}
LINEAR_HEADS = {f"linear_{name}": 4 for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
PAGED = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": WINDOW,
    "qwen2": {**MIXED, "use_sliding_window": True},
    "qwen3": {**MIXED, "use_sliding_window": True},
    "gemma2": {**MIXED, "attn_logit_softcapping": 2.0},
    "gemma3_text": MIXED,
    "gemma4_text": GEMMA4,
    "phi3": WINDOW,
    "granite": GRANITE,
    "granitemoe": GRANITE | EXPERTS,
    "gpt2": FULL_HEADS,
    "gpt_neox": FULL_HEADS,
    "gpt_oss": MIXED | EXPERTS,
    "mixtral": WINDOW | EXPERTS,
    "qwen3_moe": WINDOW | QWEN_EXPERTS,
    "qwen2_moe": {**MIXED, **QWEN_EXPERTS, "shared_expert_intermediate_size": 24},
    "phimoe": WINDOW | EXPERTS,
    "starcoder2": WINDOW,
}
FALLBACK = {
    "qwen3_5_text": (
        {"layer_types": ["linear_attention", "full_attention"], "hidden_act": "gelu", **LINEAR_HEADS},
        "batched",
    ),
    "bamba": ({"attn_layer_indices": [1], "mamba_n_heads": 6, "mamba_d_state": 8, "mamba_chunk_size": 16}, "batched"),
    "jamba": (
        {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "use_mamba_kernels": False},
        "batched",
    ),
    "mamba": ({}, "batched"),
    "bloom": ({}, "batched"),
    "falcon": (FULL_HEADS, "batched"),
    "llama4_text": ({"attention_chunk_size": 24, "intermediate_size_mlp": 72, **EXPERTS}, "one at a time"),
    "rwkv": ({"max_position_embeddings": ..., "attention_hidden_size": 48}, "one at a time"),
    "openai-gpt": (FULL_HEADS, "uncached"),
}


def check_greedy(engine, oracle, lengths=(1, 16, 45)):
    rng = random.Random(0)
    jobs = [([rng.randrange(2, VOCAB) for _ in range(length)], 24 - 3 * i) for i, length in enumerate(lengths)]
    with arriving_together(engine):
        handles = [engine.submit(prompt, max_tokens=count, temperature=0, n=1 + count % 2) for prompt, count in jobs]
    for (prompt, count), handle in zip(jobs, handles, strict=True):
        for choice in handle.result().choices:
            oracle.check(prompt, choice.token_ids, count)


@pytest.mark.parametrize("kind", PAGED)
def test_the_paged_runner_is_right_with_either_kernels(kind, tmp_path):
    model = save_tiny(tmp_path, kind, **PAGED[kind])
    oracle = Oracle(model)
    for kernels, name in (("tuned", "cpu"), ("reference", "reference")):
        with Engine(model, in_process=True, device="cpu", kernels=kernels, step_tokens=24) as engine:
            assert (engine.info.path, engine.info.kernels) == ("paged", name), engine.info
            check_greedy(engine, oracle)


def test_layers_that_share_the_cache_of_others_survive_preemption(tmp_path):
    model = save_tiny(tmp_path, "gemma4_text", **GEMMA4)
    with Engine(model, in_process=True, device="cpu", kv_cache_bytes=110_000, step_tokens=24, strict=True) as engine:
        check_greedy(engine, Oracle(model), (14, 15, 9, 3, 45))
        assert engine.load.preemptions


@pytest.mark.parametrize("kind", FALLBACK)
def test_the_fallback_runner_is_right_while_jobs_join_and_leave(kind, tmp_path):
    changes, mode = FALLBACK[kind]
    model = save_tiny(tmp_path, kind, **changes)
    with Engine(model, in_process=True, device="cpu", max_sequences=3, step_tokens=24) as engine:
        assert engine.info.path == "general"
        assert engine.info.path_reason.endswith(mode)
        check_greedy(engine, Oracle(model), (1, 16, 45, 3, 30))


def test_the_fallback_runner_batches_past_a_window_and_survives_preemption(tmp_path, monkeypatch):
    monkeypatch.setattr("engine.model.loading.description.model_config._PAGED_LAYER_TYPES", set())
    model = save_tiny(tmp_path, "gemma2", **PAGED["gemma2"])
    with Engine(model, in_process=True, device="cpu", kv_cache_bytes=100_000) as engine:
        assert engine.info.path_reason.endswith("batched")
        check_greedy(engine, Oracle(model), (14, 15, 9, 3, 45))
        assert engine.load.preemptions


def test_a_runner_that_cannot_speculate_or_have_graphs_says_so(tiny, monkeypatch):
    settings = {"in_process": True, "device": "cpu", "kernels": "reference", "graphs": True, "speculate": True}
    with Engine(tiny, **settings) as engine:
        (graphs,) = engine.info.warnings
        assert graphs.endswith("because it runs on the reference kernels.")
    monkeypatch.setattr("engine.model.transformers_internals.uses_attention_interface", lambda config: False)
    with Engine(tiny, **settings) as engine:
        graphs, speculation = engine.info.warnings
        assert graphs.startswith("--graphs has no effect")
        assert "although --speculate asks for it: the fallback runner" in speculation


def test_longrope_keeps_its_first_context_unless_the_operator_asks_for_more(tmp_path):
    model = save_tiny(tmp_path, "phi3", **PHI_LONG)
    oracle = Oracle(model)
    with Engine(model, in_process=True, device="cpu") as engine:
        assert (engine.info.path, engine.info.context_tokens) == ("paged", 32)
    with Engine(model, in_process=True, device="cpu", max_model_len=128) as engine:
        assert "LongRoPE" in engine.info.path_reason
        prompts = [list(range(2, 2 + length)) for length in (2, 25, 45)]
        handles = [engine.submit(prompt, max_tokens=16, temperature=0, ignore_eos=True) for prompt in prompts]
        for prompt, handle in zip(prompts, handles, strict=True):
            for token in handle.result().choices[0].token_ids:
                assert token == oracle.logits(prompt)[-1].argmax()
                prompt.append(token)
