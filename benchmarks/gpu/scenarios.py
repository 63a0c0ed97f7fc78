"""The models, settings and prompts with which the engine's logits are compared with transformers'."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.synthetic import shape
from engine.config import BLOCK_TOKENS


@dataclass(frozen=True, slots=True)
class Scenario:
    config: dict[str, Any]
    prompts: list[list[int]]
    max_tokens: int
    settings: dict[str, Any]
    """For the engine."""
    options: dict[str, Any] = field(default_factory=dict)
    """For each job."""
    needs_graphs: bool = True
    needs_preemption: bool = False


def mixed_prompts(smoke: bool, seed: int = 0) -> list[list[int]]:
    """Of many lengths. Three in four begin with the same stem."""
    rng = random.Random(seed)
    count, stem_tokens, most_own_tokens = (3, 20, 12) if smoke else (96, 300, 200)
    stem = _tokens(rng, stem_tokens)
    return [(stem if index % 4 else []) + _tokens(rng, rng.randint(1, most_own_tokens)) for index in range(count)]


def _tokens(rng: random.Random, count: int) -> list[int]:
    return [rng.randrange(256) for _ in range(count)]


def _family(smoke: bool, kind: str, heads: tuple[int, int, int], layers: int = 1, **config: Any) -> Scenario:
    """A smoke test has as few `layers` as it can, and always the same small heads."""
    if smoke:
        return Scenario(shape(kind, 320, 32, 64, layers, (2, 1, 16)) | config, mixed_prompts(smoke), 3, {})
    settings = {"max_sequences": 128, "step_tokens": 1024, "kv_cache_bytes": 256 << 20}
    return Scenario(shape(kind, 4096, 512, 1024, 2, heads) | config, mixed_prompts(smoke), 48, settings)


def llama(smoke: bool) -> Scenario:
    return _family(smoke, "llama", (8, 2, 64))


def qwen3(smoke: bool) -> Scenario:
    return _family(smoke, "qwen3", (8, 4, 128))


def gemma(smoke: bool) -> Scenario:
    """One layer with a window that the prompts outgrow, and one without."""
    config: dict[str, Any] = {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 12 if smoke else 160,
        "query_pre_attn_scalar": 16 if smoke else 256,
    }
    return _family(smoke, "gemma3_text", (4, 2, 256), layers=2, **config)


def experts(smoke: bool) -> Scenario:
    """transformers' experts make the host wait on most cards, and then they cannot be recorded."""
    config: dict[str, Any] = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32 if smoke else 256}
    return replace(_family(smoke, "qwen3_moe", (8, 4, 128), **config), needs_graphs=False)


def fp8(smoke: bool) -> Scenario:
    plain = llama(smoke)
    return replace(plain, settings=plain.settings | {"quantize": "fp8"})


def logits_processors(smoke: bool) -> Scenario:
    options = {"repetition_penalty": 1.5, "frequency_penalty": 1, "logit_bias": {70: 3}, "guided_regex": "[a-m]{99}"}
    return replace(llama(smoke), options=options)


def preemption(smoke: bool) -> Scenario:
    plain = llama(smoke)
    if smoke:  # Two sequences that each grow to three blocks.
        plain = replace(plain, prompts=[list(range(16)), list(range(16, 32))], max_tokens=18)
    config = plain.config
    token_bytes = 2 * 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    cache_bytes = (4 if smoke else 128) * BLOCK_TOKENS * token_bytes
    return replace(plain, settings=plain.settings | {"kv_cache_bytes": cache_bytes}, needs_preemption=True)


def long_prompt(smoke: bool) -> Scenario:
    """One prompt of 16,000 tokens, three times."""
    plain = _family(smoke, "llama", (8, 2, 128), max_position_embeddings=16384)
    return replace(plain, prompts=[_tokens(random.Random(0), 100 if smoke else 16_000)] * 3)


def two_stages(smoke: bool) -> Scenario:
    """Both are on one card."""
    plain = _family(smoke, "llama", (8, 2, 64), layers=2)
    stages = {"stages": 2, "device": "cpu" if smoke else "cuda:0,cuda:0", "in_process": False}
    return replace(plain, settings=plain.settings | stages)


SCENARIOS: dict[str, Callable[[bool], Scenario]] = {
    "two stages": two_stages,
    "Llama": llama,
    "Qwen3": qwen3,
    "Gemma 3": gemma,
    "Qwen3-MoE": experts,
    "fp8": fp8,
    "logits processors": logits_processors,
    "preemption": preemption,
    "long prompt": long_prompt,
}
