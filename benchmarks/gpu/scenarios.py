"""The models, settings and prompts with which the logits check compares the engine with transformers."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from benchmarks.models.synthetic import Config, Heads, kv_items_per_token, model_config, tiny_config
from engine.config import BLOCK_TOKENS

_KV_ITEM_BYTES = 2  # The KV cache is float16 or bfloat16.


@dataclass(frozen=True, slots=True)
class Scenario:
    """One model with the jobs to run on it."""

    config: Config
    prompts: list[list[int]]
    max_tokens: int
    settings: dict[str, Any]
    """The settings of the engine."""
    options: dict[str, Any] = field(default_factory=dict)
    """The options of each job."""
    needs_graphs: bool = True
    """Whether the check fails if the engine has no CUDA graphs."""
    needs_preemption: bool = False
    """Whether the check fails if no sequence is preempted."""
    scheme: str | None = None
    """Which of `kernel_checks.quantized.SCHEMES` the checkpoint is quantised with."""

    @property
    def uses_fp8(self) -> bool:
        return self.settings.get("quantize") == "fp8"

    def with_settings(self, **settings: Any) -> Self:
        return replace(self, settings=self.settings | settings)

    def with_config(self, **config: Any) -> Self:
        return replace(self, config=self.config | config)


def mixed_prompts(smoke: bool, seed: int = 0) -> list[list[int]]:
    """Return prompts of many lengths. Three in four begin with the same prefix."""
    count = 3 if smoke else 96
    prefix_tokens = 20 if smoke else 300
    max_own_tokens = 12 if smoke else 200
    rng = random.Random(seed)
    prefix = _random_tokens(rng, prefix_tokens)
    prompts = []
    for index in range(count):
        prompt = _random_tokens(rng, rng.randint(1, max_own_tokens))
        if index % 4 != 0:
            prompt = prefix + prompt
        prompts.append(prompt)
    return prompts


def _random_tokens(rng: random.Random, count: int) -> list[int]:
    return [rng.randrange(256) for _ in range(count)]


def _basic_scenario(smoke: bool, model_type: str, heads: Heads, smoke_layers: int = 1) -> Scenario:
    """Run mixed prompts on a small model. A smoke test has as few layers as it can, and always the same tiny heads."""
    prompts = mixed_prompts(smoke)
    if smoke:
        return Scenario(tiny_config(model_type, smoke_layers), prompts, max_tokens=3, settings={})
    config = model_config(model_type, vocab_size=4096, hidden_size=512, intermediate_size=1024, layers=2, heads=heads)
    settings = {"max_sequences": 128, "step_tokens": 1024, "kv_cache_bytes": 256 << 20}
    return Scenario(config, prompts, max_tokens=48, settings=settings)


def llama(smoke: bool) -> Scenario:
    return _basic_scenario(smoke, "llama", Heads(query=8, kv=2, size=64))


def qwen3(smoke: bool) -> Scenario:
    return _basic_scenario(smoke, "qwen3", Heads(query=8, kv=4, size=128))


def gemma(smoke: bool) -> Scenario:
    """One layer has a sliding window that the prompts outgrow, and the other has none."""
    scenario = _basic_scenario(smoke, "gemma3_text", Heads(query=4, kv=2, size=256), smoke_layers=2)
    window = 12 if smoke else 160
    return scenario.with_config(
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=window,
        query_pre_attn_scalar=scenario.config["head_dim"],
    )


def gemma4(smoke: bool) -> Scenario:
    """The global layers have heads of 512, the last layers share the cache of the first, and all have extra inputs."""
    scenario = _basic_scenario(smoke, "gemma4_text", Heads(query=8, kv=1, size=256))
    layer_types = ["full_attention"] if smoke else ["sliding_attention", "full_attention"]
    return scenario.with_config(
        num_hidden_layers=2 * len(layer_types),
        num_kv_shared_layers=len(layer_types),
        layer_types=2 * layer_types,
        sliding_window=160,
        global_head_dim=2 * scenario.config["head_dim"],
        hidden_size_per_layer_input=16,
        vocab_size_per_layer_input=scenario.config["vocab_size"],
    )


def mixture_of_experts(smoke: bool) -> Scenario:
    scenario = _basic_scenario(smoke, "qwen3_moe", Heads(query=8, kv=4, size=128))
    expert_size = 32 if smoke else 256
    return scenario.with_config(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=expert_size)


def hybrid(smoke: bool) -> Scenario:
    """A gated delta net and a layer of attention share the pool, and the prompts' common prefix has a saved state."""
    scenario = _basic_scenario(smoke, "qwen3_5_text", Heads(query=8, kv=2, size=256), smoke_layers=2)
    head_size = 16 if smoke else 128
    return scenario.with_config(
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=1 if smoke else 4,
        linear_num_value_heads=2 if smoke else 8,
        linear_key_head_dim=head_size,
        linear_value_head_dim=head_size,
    )


def fp8(smoke: bool) -> Scenario:
    return llama(smoke).with_settings(quantize="fp8")


def with_fp8_cache(scenario: Callable[[bool], Scenario]) -> Callable[[bool], Scenario]:
    return lambda smoke: scenario(smoke).with_settings(kv_cache_dtype="fp8")


def gpt_oss(smoke: bool) -> Scenario:
    """The experts are MXFP4, and attention has sinks."""
    scenario = _basic_scenario(smoke, "gpt_oss", Heads(query=8, kv=2, size=64))
    return replace(scenario.with_config(num_local_experts=8, num_experts_per_tok=2), scheme="MXFP4")


def quantized(scenario: Callable[[bool], Scenario], scheme: str) -> Callable[[bool], Scenario]:
    return lambda smoke: replace(scenario(smoke), scheme=scheme)


def logits_processors(smoke: bool) -> Scenario:
    options = {"repetition_penalty": 1.5, "frequency_penalty": 1, "logit_bias": {70: 3}, "guided_regex": "[a-m]{99}"}
    return replace(llama(smoke), options=options)


def preemption(smoke: bool) -> Scenario:
    """The KV cache is too small for all the sequences at once."""
    scenario = replace(llama(smoke), needs_preemption=True)
    if smoke:  # These two sequences each grow to three blocks.
        scenario = replace(scenario, prompts=[list(range(16)), list(range(16, 32))], max_tokens=18)
    cache_blocks = 4 if smoke else 128
    block_bytes = BLOCK_TOKENS * kv_items_per_token(scenario.config) * _KV_ITEM_BYTES
    return scenario.with_settings(kv_cache_bytes=cache_blocks * block_bytes)


def long_prompt(smoke: bool) -> Scenario:
    """One prompt of 16,000 tokens is submitted three times."""
    scenario = _basic_scenario(smoke, "llama", Heads(query=8, kv=2, size=128))
    scenario = scenario.with_config(max_position_embeddings=16384)
    prompt_tokens = 100 if smoke else 16_000
    prompt = _random_tokens(random.Random(0), prompt_tokens)
    return replace(scenario, prompts=[prompt] * 3)


def two_stages(smoke: bool) -> Scenario:
    """The model is split into two pipeline stages, which are both on one GPU."""
    scenario = _basic_scenario(smoke, "llama", Heads(query=8, kv=2, size=64), smoke_layers=2)
    device = "cpu" if smoke else "cuda:0,cuda:0"
    return scenario.with_settings(stages=2, device=device, in_process=False)


def two_shards(smoke: bool) -> Scenario:
    """Attention, experts and the vocabulary are split, and only the first shard applies the jobs' penalties."""
    scenario = replace(mixture_of_experts(smoke), options={"repetition_penalty": 1.5, "frequency_penalty": 1})
    return _in_two_shards(scenario, smoke)


def hybrid_in_two_shards(smoke: bool) -> Scenario:
    """The states are split, and the only KV head is replicated."""
    return _in_two_shards(hybrid(smoke).with_config(num_key_value_heads=1), smoke)


def gpt_oss_in_two_shards(smoke: bool) -> Scenario:
    """The sinks and the packed experts are split, and only the first shard adds the outputs' biases."""
    return _in_two_shards(gpt_oss(smoke), smoke)


def _in_two_shards(scenario: Scenario, smoke: bool) -> Scenario:
    """Two GPUs use NCCL within CUDA graphs. On one GPU, the shards add up through gloo, which no graph can hold."""
    shares_gpu = not smoke and torch.cuda.device_count() == 1
    device = "cpu" if smoke else "cuda:0,cuda:1"
    if shares_gpu:
        device = "cuda:0,cuda:0"
    sharded = scenario.with_settings(tensor_parallel=2, device=device, in_process=False, graphs=not shares_gpu)
    return replace(sharded, needs_graphs=not shares_gpu)


SCENARIOS: dict[str, Callable[[bool], Scenario]] = {
    "two stages": two_stages,
    "two shards": two_shards,
    "Qwen3.5 in two shards": hybrid_in_two_shards,
    "gpt-oss in two shards": gpt_oss_in_two_shards,
    "Llama": llama,
    "Qwen3": qwen3,
    "Gemma 3": gemma,
    "Gemma 4": gemma4,
    "Qwen3-MoE": mixture_of_experts,
    "Qwen3.5": hybrid,
    "fp8": fp8,
    "Gemma 3 with an fp8 cache": with_fp8_cache(gemma),
    "gpt-oss in MXFP4": gpt_oss,
    "Llama in FP8 by block, with an fp8 cache": with_fp8_cache(quantized(llama, "FP8 by block")),
    "Llama in FP8 by channel": quantized(llama, "FP8 by channel"),
    "Llama in int8": quantized(llama, "int8 with int8 inputs"),
    "Qwen3-MoE in int4": quantized(mixture_of_experts, "int4"),
    "logits processors": logits_processors,
    "preemption": preemption,
    "long prompt": long_prompt,
}
NOT_IN_SMOKE_TEST = (
    "Gemma 3 with an fp8 cache",
    "gpt-oss in MXFP4",
    "gpt-oss in two shards",
    "Qwen3.5 in two shards",
    "Llama in FP8 by channel",
    "Llama in int8",
    "Qwen3-MoE in int4",
)
"""The interpreter is slow, and these differ from another scenario only in kernels that have tests of their own."""
