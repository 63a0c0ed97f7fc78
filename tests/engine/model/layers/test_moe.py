"""Mixture-of-experts blocks on the kernels: each against transformers' own, and what loading and a pass may cost."""

import random
import weakref

import pytest
import torch
from torch.testing import assert_close
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from engine import Engine
from engine.config import EngineConfig
from engine.kernels.cpu.kernels import CpuKernels
from engine.kernels.reference import Kernels
from engine.model.layers.fusion import fuse, tuned
from engine.model.layers.moe import MoeBlock
from engine.model.layers.moe_internals import BLOCK_KINDS, block_kind
from engine.model.loading.checkpoint import Checkpoint
from engine.model.loading.flops import count_flops
from engine.model.loading.offload import move_all_but_projections
from engine.model.loading.runners import paged_loader
from tests.engine.arrival import arriving_together
from tests.models import SHAPE, VOCAB, Oracle, save_tiny

LOCAL = {"num_local_experts": 6, "num_experts_per_tok": 3}
QWEN = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
SHARED = {**QWEN, "shared_expert_intermediate_size": 48}
ONLY_ATTENTION = {"layer_types": ["full_attention"] * 2}
WINDOWS = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
NEMOTRON = {
    "layers_block_type": ["attention", "moe"],
    "num_hidden_layers": ...,
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 48,
    "routed_scaling_factor": 2.5,
}
MODELS = {
    "mixtral": LOCAL,
    "qwen3_moe": {**QWEN, "norm_topk_prob": True},
    "qwen2_moe": SHARED,
    "qwen3_next": SHARED | ONLY_ATTENTION,
    "qwen3_5_moe_text": SHARED | ONLY_ATTENTION,
    "gpt_oss": LOCAL | WINDOWS,
    "granitemoe": {**LOCAL, "residual_multiplier": 0.5},
    "granitemoeshared": {**LOCAL, "shared_intermediate_size": 48},
    "granitemoehybrid": {**LOCAL, "shared_intermediate_size": 48, "layer_types": ["attention"] * 2, "mamba_n_heads": 4},
    "lfm2_moe": {**QWEN, **ONLY_ATTENTION, "num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "nemotron_h": NEMOTRON,
}
VARIANTS = [
    ("nemotron_h", {"moe_latent_size": 16, "norm_topk_prob": False, "mlp_bias": True}),
    ("lfm2_moe", {"use_expert_bias": False}),
]


def random_model(kind, **changes):
    if kind not in CONFIG_MAPPING:
        pytest.skip(f"This version of transformers has no {kind}.")
    torch.manual_seed(0)
    settings = {name: value for name, value in (SHAPE | MODELS[kind] | changes).items() if value is not ...}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings)).eval().requires_grad_(False)


def blocks_of(model):
    return [module for module in model.modules() if block_kind(module)]


def test_every_kind_of_block_is_tested():
    assert {type(blocks_of(random_model(kind))[0]).__name__ for kind in MODELS} == set(BLOCK_KINDS)


@pytest.mark.parametrize(("kind", "changes"), [(kind, {}) for kind in MODELS] + VARIANTS)
def test_a_block_gives_what_the_original_gives(kind, changes):
    block = blocks_of(random_model(kind, **changes))[0]
    for tensor in [*block.parameters(), *block.buffers()]:  # Biases begin as zeros, which would hide a mistake.
        tensor.normal_(std=0.3)
    x = 3 * torch.randn(1, 23, SHAPE["hidden_size"])  # This is large enough for gpt-oss to clamp.
    expected = block(x)
    for kernels in (Kernels(), CpuKernels(torch.get_num_threads())):
        replacement = tuned(block, kernels)
        assert isinstance(replacement, MoeBlock)
        found = replacement(x)
        assert type(found) is type(expected)
        assert_close(found[0], expected[0], atol=1e-5 * float(expected[0].abs().max()), rtol=0)


@pytest.mark.parametrize(
    ("kind", "changes"), [("mixtral", {"hidden_act": "gelu"}), ("nemotron_h", {"n_group": 2, "topk_group": 1})]
)
def test_a_block_with_another_activation_or_routing_keeps_transformers_code(kind, changes):
    block = blocks_of(random_model(kind, **changes))[0]
    assert tuned(block, Kernels()) is block


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_gives_the_tokens_of_transformers_in_a_mixed_batch_under_preemption(kind, tmp_path, monkeypatch):
    model = save_tiny(tmp_path, kind, **MODELS[kind])
    oracle = Oracle(model)
    rng = random.Random(0)
    prompts = [[rng.randrange(2, VOCAB) for _ in range(length)] for length in (14, 15, 29)]
    # The cache is sized in blocks, because a block's bytes depend on the width of the processor's vectors.
    monkeypatch.setattr(paged_loader, "paged_blocks", lambda config, cache, device: cache.layout.blocks_needed(48))
    with Engine(model, in_process=True, device="cpu", step_tokens=24, strict=True) as engine:
        assert (engine.info.path, engine.info.kernels) == ("paged", "cpu")
        with arriving_together(engine):
            handles = [engine.submit(prompt, max_tokens=10, temperature=0) for prompt in prompts]
        for prompt, handle in zip(prompts, handles, strict=True):
            oracle.check(prompt, handle.result().choices[0].token_ids, 10)
        assert engine.load.preemptions


def test_a_step_has_less_room_for_draft_tokens_than_in_a_dense_model(tiny, tmp_path):
    with Engine(tiny, in_process=True, device="cpu") as dense:
        dense_free_rows = dense.info.free_rows
    model = save_tiny(tmp_path, "mixtral", **MODELS["mixtral"])
    with Engine(model, in_process=True, device="cpu") as engine:
        assert 0 < engine.info.free_rows < dense_free_rows


def test_each_layers_experts_are_freed_before_the_next_layers_are_packed():
    model = random_model("qwen3_moe", num_hidden_layers=3)
    originals = [weakref.ref(block.experts.down_proj.untyped_storage()) for block in blocks_of(model)]
    still_held = []

    class Watching(CpuKernels):
        def experts(self, spec):
            still_held.append(sum(original() is not None for original in originals))
            return super().experts(spec)

    fuse(model, Watching(torch.get_num_threads()))
    assert still_held == [3, 2, 1]
    assert not any(original() for original in originals)


def test_the_flops_are_those_of_the_experts_that_a_token_goes_through():
    sparse = count_flops(random_model("gpt_oss", num_experts_per_tok=1))
    denser = count_flops(random_model("gpt_oss", num_experts_per_tok=2, num_local_experts=7))
    expert_weights = 3 * SHAPE["hidden_size"] * SHAPE["intermediate_size"]
    router_row = SHAPE["hidden_size"]
    assert denser.per_token - sparse.per_token == 2 * SHAPE["num_hidden_layers"] * (expert_weights + router_row)


@pytest.fixture
def launches(monkeypatch):
    """The arguments of each launch of a Triton kernel, by the kernel's name. No kernel is run."""
    launcher = pytest.importorskip("engine.kernels.gpu.launcher")
    recorded = []
    monkeypatch.setattr(launcher, "launch", lambda kernel, grid, *arguments, **_: recorded.append((kernel, arguments)))
    return recorded


@pytest.mark.parametrize("kind", MODELS)
def test_on_a_gpu_no_block_makes_the_host_wait(kind, launches):
    """torch's meta device has no data, so on it whatever reads a value back raises."""
    gpu = pytest.importorskip("engine.kernels.gpu.kernels")
    block = blocks_of(random_model(kind))[0].to("meta", torch.bfloat16)
    x = torch.empty(1, 5, SHAPE["hidden_size"], dtype=torch.bfloat16, device="meta")
    assert tuned(block, gpu.TritonKernels(0, {}))(x)[0].shape[-2:] == x.shape[-2:]
    names = [kernel.__name__ for kernel, _ in launches]
    assert names[:5] == ["route", "group_routes", "project_groups", "project_groups", "sum_routes"]


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_for_fp8_the_experts_wait_on_the_host_and_are_quantised_one_by_one(kind, tmp_path, launches):
    gpu = pytest.importorskip("engine.kernels.gpu.kernels")
    checkpoint = Checkpoint(EngineConfig(save_tiny(tmp_path, kind, **MODELS[kind], intermediate_size=32)))
    model = checkpoint.load(torch.float32, torch.device("cpu"))
    tokens = torch.arange(2, 9)[None]
    expected = model(tokens).logits
    move_all_but_projections(model, torch.device("cpu"))
    assert_close(model(tokens).logits, expected)  # The check at load runs the model in this state.

    model = checkpoint.load(torch.bfloat16, torch.device("cpu"))
    move_all_but_projections(model, torch.device("meta"))
    assert not [name for name, _ in model.named_parameters() if "proj" in name and "bias" not in name]
    fuse(model, gpu.TritonKernels(0, {}, quantize=True))
    quantised = [weight for _, (weight, *_) in launches]
    assert all(weight.is_meta and weight.ndim == 2 for weight in quantised)
    assert sum(weight.numel() for weight in quantised) == checkpoint.projection_weight_count()
