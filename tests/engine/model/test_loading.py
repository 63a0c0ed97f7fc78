import json
import random
from pathlib import Path

import pytest

from engine import Engine, ModelError
from engine.kernels.cpu.kernels import CpuKernels
from tests.models import VOCAB, Oracle, save_tiny

WINDOW = {"sliding_window": 12}
MIXED = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
FULL_HEADS = {"num_key_value_heads": ..., "head_dim": ..., "max_position_embeddings": 256}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": WINDOW,
    "qwen2": {**MIXED, "use_sliding_window": True},
    "qwen3": {},
    "gemma2": {**MIXED, "attn_logit_softcapping": 2.0},
    "phi3": WINDOW,
    "gpt2": FULL_HEADS,
    "gpt_neox": FULL_HEADS,
    "gpt_oss": {**MIXED, "num_local_experts": 4, "num_experts_per_tok": 2},
}


@pytest.mark.parametrize("kind", FAMILIES)
def test_both_paths_give_the_tokens_of_transformers(kind, tmp_path):
    model, rng = save_tiny(tmp_path, kind, **FAMILIES[kind]), random.Random(0)
    prompts = [[rng.randrange(2, VOCAB) for _ in range(length)] for length in (1, 16, 45)]
    oracle = Oracle(model)
    for kernels, name in (("tuned", "cpu"), ("reference", "reference")):
        with Engine(model, in_process=True, device="cpu", kernels=kernels, step_tokens=24) as engine:
            assert engine.info.kernels == name, engine.info.warnings
            handles = [engine.submit(prompt, max_tokens=24, temperature=0) for prompt in prompts]
            for prompt, handle in zip(prompts, handles, strict=True):
                oracle.check(prompt, handle.result().choices[0].token_ids, 24)


def test_a_wrong_kernel_is_found_at_load_and_the_reference_runs(tiny, monkeypatch, caplog):
    right = CpuKernels.gated_silu
    monkeypatch.setattr(CpuKernels, "gated_silu", lambda self, x: right(self, x) * 1.02)
    with Engine(tiny, in_process=True, device="cpu") as engine:
        assert engine.info.kernels == "reference"
        assert "THE TUNED PATH IS OFF" in caplog.text
        Oracle(tiny).check([5, 6], engine.submit([5, 6], max_tokens=8, temperature=0).result().choices[0].token_ids, 8)


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of type conv"), ("bloom", {}, "paged cache")],
)
def test_a_model_that_would_be_wrong_is_refused(kind, changes, cause, tmp_path):
    with pytest.raises(ModelError, match=cause):
        Engine(save_tiny(tmp_path, kind, **changes), in_process=True)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"device": "abacus"}, "abacus"), ({"dtype": "int3"}, "int3"), ({"kv_cache_bytes": 10}, "needs at least")],
)
def test_a_bad_setting_is_named(tiny, settings, cause):
    with pytest.raises(ModelError, match=cause):
        Engine(tiny, in_process=True, **settings)


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(ModelError, match="Cannot find a model called"):
        Engine(str(tmp_path), in_process=True)


def test_bfloat16_runs_on_the_reference_path(tiny):
    with Engine(tiny, in_process=True, device="cpu", dtype="bfloat16") as engine:
        assert (engine.info.dtype, engine.info.kernels) == ("bfloat16", "reference")
        assert engine.submit("Hi", max_tokens=5, ignore_eos=True).result().usage.completion_tokens == 5


def test_the_generation_config_gives_defaults_and_every_eos(tmp_path, tiny):
    model = save_tiny(tmp_path)
    with Engine(tiny, in_process=True) as engine:
        greedy = engine.submit("Hi", max_tokens=9, temperature=0).result().choices[0].token_ids
    config = {"do_sample": False, "max_new_tokens": 9, "eos_token_id": [1, greedy[4]]}
    Path(model, "generation_config.json").write_text(json.dumps(config))
    with Engine(model, in_process=True) as engine:
        stopped = engine.submit("Hi").result().choices[0]
        assert (stopped.token_ids, stopped.finish_reason) == (greedy[: greedy.index(greedy[4]) + 1], "stop")
        assert engine.submit("Hi", ignore_eos=True).result().choices[0].token_ids == greedy
        assert engine.submit("Hi", ignore_eos=True, do_sample=True, seed=1).result().choices[0].token_ids != greedy
