"""Tiny random hybrids run on the paged runner, and give the tokens and the log-probabilities of transformers."""

import random
from dataclasses import replace
from queue import SimpleQueue

import pytest
import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from engine import Engine
from engine.kernels.cpu.mixers import CpuMixerKernel
from engine.kernels.states import NO_STATE
from engine.model.loading.runners import paged_loader
from engine.options import parse_options
from engine.prompts import Continuation
from engine.results import Delta
from tests.engine.arrival import arriving_together
from tests.models import VOCAB, Oracle, handed_back, save_tiny

# With wide keys and values, a block that has room for a state holds few tokens, so that sequences cross blocks.
DELTA_NETS = {
    "head_dim": 64,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 24,
}
GRANITE = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": ...,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "mamba_expand": 1,
    "mamba_n_heads": 4,
    "mamba_n_groups": 2,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
    "mamba_proj_bias": True,
    "shared_intermediate_size": 72,
    "num_local_experts": 0,
    "residual_multiplier": 0.6,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
}
CONVOLUTIONS = {"layer_types": ["conv", "full_attention"], "conv_bias": True}
HYBRIDS = {
    "qwen3_5_text": DELTA_NETS,
    "qwen3_5_moe_text": DELTA_NETS | QWEN_EXPERTS,
    "qwen3_next": DELTA_NETS | QWEN_EXPERTS,
    "nemotron_h": {
        "num_hidden_layers": ...,
        "head_dim": 64,
        "hybrid_override_pattern": "M-M*E",
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 32,
        "chunk_size": 16,
        "n_routed_experts": 4,
        "moe_intermediate_size": 24,
        "moe_shared_expert_intermediate_size": 24,
    },
    "granitemoehybrid": GRANITE,
    "lfm2": CONVOLUTIONS,
    "lfm2_moe": CONVOLUTIONS | QWEN_EXPERTS | {"num_dense_layers": 1},
}
SETTINGS = {"in_process": True, "device": "cpu", "step_tokens": 24, "max_sequences": 8, "max_model_len": 128}
GREEDY = {"temperature": 0, "logprobs": True}


def save_hybrid(folder, kind, **changes):
    """As transformers initialises them, most heads forget within a token, which would hide a wrong state."""
    if kind not in CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {kind}")
    name = save_tiny(folder, kind, **HYBRIDS[kind] | changes)
    model = AutoModelForCausalLM.from_pretrained(name)
    for module in model.modules():
        if hasattr(module, "A_log"):
            module.A_log.data = torch.linspace(-5, 0, len(module.A_log))
            module.dt_bias.data = torch.randn_like(module.dt_bias)
    model.save_pretrained(name)
    return name


def prompt_of(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(2, VOCAB), k=length)


def check_logprobs(oracle, prompt, choice, tolerance=1e-3):
    tokens = choice.token_ids
    logprobs = oracle.logits([*prompt, *tokens[:-1]])[len(prompt) - 1 :].log_softmax(-1)
    expected = logprobs[range(len(tokens)), tokens].tolist()
    assert [entry.logprob for entry in choice.logprobs] == pytest.approx(expected, abs=tolerance)


def check_batch(engine, oracle, prompts, max_tokens=6, **options):
    with arriving_together(engine):
        handles = [engine.submit(prompt, max_tokens=max_tokens, **GREEDY, **options) for prompt in prompts]
    results = [handle.result() for handle in handles]
    for prompt, result in zip(prompts, results, strict=True):
        check_logprobs(oracle, prompt, result.choices[0])
    return results


@pytest.fixture(scope="module", params=HYBRIDS)
def model(request, tmp_path_factory):
    return save_hybrid(tmp_path_factory.mktemp("hybrid"), request.param)


@pytest.fixture(scope="module")
def oracle(model):
    return Oracle(model)


@pytest.fixture(scope="module")
def engine(model):
    with Engine(model, strict=True, **SETTINGS) as engine:
        assert (engine.info.path, engine.info.kernels) == ("paged", "cpu")
        yield engine


def test_prompts_in_pieces_share_steps_with_single_tokens(engine, oracle):
    prompts = [prompt_of(length) for length in (1, 2, 25, 61)]
    for prompt, result in zip(prompts, check_batch(engine, oracle, prompts), strict=True):
        oracle.check(prompt, result.choices[0].token_ids, 6)


def test_choices_fork_from_one_state(engine, oracle):
    prompt = prompt_of(30)
    choices = engine.submit(prompt, n=3, seed=1, temperature=2, max_tokens=5, logprobs=True).result().choices
    assert len({choice.token_ids for choice in choices}) == 3
    for choice in choices:
        check_logprobs(oracle, prompt, choice)


def test_a_shared_prefix_goes_on_from_a_saved_state(engine, oracle):
    prompts = [prompt_of(70) + prompt_of(5, seed) for seed in range(3)]
    check_batch(engine, oracle, prompts[:2])
    (result,) = check_batch(engine, oracle, prompts[2:])
    assert result.usage.cached_tokens == 64


def test_a_job_goes_on_from_a_snapshot(engine, oracle):
    prompt = prompt_of(20)
    options = {"max_tokens": 6, "temperature": 0}
    so_far = engine.submit(prompt, **options).result().choices[0].token_ids[:3]
    oracle.check(prompt, handed_back(engine, prompt, options, so_far).choices[0].token_ids, 6)


def test_a_sessions_next_step_goes_on_from_its_state(engine, oracle):
    def step(history, addition):
        events = SimpleQueue()
        engine.start(Continuation("a", history, addition), parse_options(GREEDY | {"max_tokens": 4}), events.put)
        return next(event for event in iter(events.get, None) if not isinstance(event, Delta))

    first = tuple(prompt_of(21))
    second = tuple(prompt_of(7))
    history = first + step((), first).choices[0].token_ids
    result = step(history, second)
    engine.release("a")
    assert result.usage.cached_tokens >= len(history) - 1
    check_logprobs(oracle, history + second, result.choices[0])


def test_prompt_logprobs_and_beams_are_right(engine, oracle):
    prompt = prompt_of(35)
    logprobs = oracle.logits(prompt).log_softmax(-1)
    found = engine.submit(prompt, max_tokens=1, prompt_logprobs=0).result().prompt_logprobs
    expected = logprobs[range(len(prompt) - 1), prompt[1:]].tolist()
    assert [entry.logprob for entry in found[1:]] == pytest.approx(expected, abs=1e-3)

    beams = engine.submit(prompt, max_tokens=4, num_beams=3, n=2).result().choices
    expected = oracle.beams(prompt, max_new_tokens=4, num_beams=3, num_return_sequences=2)
    assert [beam.token_ids for beam in beams] == expected


def test_preempted_sequences_are_computed_again_on_the_reference_kernels(model, oracle, monkeypatch):
    if "lfm2" in oracle.model.config.model_type and transformers.__version__.startswith("5.17"):
        pytest.skip("there, only a fused layer passes the paged cache on to its convolution")
    monkeypatch.setattr(paged_loader, "paged_blocks", lambda config, cache, device: 8 * cache.layout.blocks_needed(40))
    with Engine(model, kernels="reference", **SETTINGS) as engine:
        assert (engine.info.path, engine.info.kernels) == ("paged", "reference")
        check_batch(engine, oracle, [prompt_of(28, seed) for seed in range(8)], max_tokens=46, ignore_eos=True)
        assert engine.load.preemptions


def test_granite_with_experts_rope_and_limited_steps_in_padded_buckets(tmp_path):
    """`generate` is no oracle here, because transformers limits the steps of a prompt's tokens only."""
    changes = {"num_local_experts": 4, "position_embedding_type": "rope", "time_step_limit": (0.4, 0.9)}
    model = save_hybrid(tmp_path, "granitemoehybrid", **changes)
    with Engine(model, strict=True, graphs=True, **SETTINGS) as engine:
        check_batch(engine, Oracle(model), [prompt_of(length) for length in (3, 30)])


@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"quantize": "int8"}], ids=str)
def test_a_lower_precision_stays_close(settings, tmp_path):
    model = save_hybrid(tmp_path, "qwen3_5_text")
    prompt = prompt_of(30)
    with Engine(model, strict=True, **SETTINGS, **settings) as engine:
        (choice,) = engine.submit(prompt, max_tokens=6, **GREEDY).result().choices
    check_logprobs(Oracle(model), prompt, choice, tolerance=0.2)


def test_a_wrong_mixer_is_found_at_load(tmp_path, monkeypatch):
    def forgetful(self, projected, states, right=CpuMixerKernel.__call__):
        return right(self, projected, replace(states, read_slots=torch.full_like(states.read_slots, NO_STATE)))

    monkeypatch.setattr(CpuMixerKernel, "__call__", forgetful)
    with Engine(save_hybrid(tmp_path, "qwen3_5_text"), **SETTINGS) as engine:
        assert (engine.info.path, engine.info.kernels) == ("paged", "reference")
        assert "logits differ" in engine.info.warnings[0]
