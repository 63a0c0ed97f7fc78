"""What only a card can show."""

import pytest
import torch

from benchmarks.gpu import stages
from benchmarks.gpu.cases import cases
from engine import Engine
from tests.engine.kernels import checks
from tests.models import Oracle

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
ON_CARD = {"dtype": torch.bfloat16, "device": "cuda"}


@pytest.fixture(params=[0, 132], ids=["whole", "split"])
def kernels(request):
    from engine.kernels.gpu.kernels import TritonKernels

    return TritonKernels(request.param)


@pytest.mark.parametrize("shape", [(32, 8, 64, 64), (14, 2, 128, 128), (8, 4, 256, 256), (4, 4, 80, 80)])
@pytest.mark.parametrize("extra", checks.EXTRAS)
def test_attention(kernels, shape, extra):
    checks.check_attention(kernels, shape, extra, **ON_CARD)
    checks.check_shared_prefix(kernels, shape, extra, 70, **ON_CARD)


def test_norm_activation_and_sampling(kernels):
    for width in (128, 4096, 5000):
        checks.check_rows(kernels, width, **ON_CARD)
    checks.check_sampling(kernels, 200, 128256, **ON_CARD)


def test_graphs_in_float32_give_the_tokens_of_transformers(tiny):
    prompts = [list(range(2, 2 + length)) for length in (1, 16, 45, 200)]
    with Engine(tiny, device="cuda", dtype="float32", step_tokens=64, kv_cache_bytes=1 << 24) as engine:
        assert (engine.info.kernels, engine.info.graphs) == ("triton", True), engine.info.warnings
        handles = [engine.submit(prompt, max_tokens=40, temperature=0) for prompt in prompts]
        oracle = Oracle(tiny)
        for prompt, handle in zip(prompts, handles, strict=True):
            oracle.check(prompt, handle.result().choices[0].token_ids, 40)


def test_a_mixed_batch_in_bfloat16_agrees_with_transformers():
    assert stages.check(stages.Machine(smoke=False), cases(smoke=True)[0]) > 0


def test_fp8_runs_in_graphs(tiny):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no fp8")
    with Engine(tiny, device="cuda", quantize="fp8", kv_cache_bytes=1 << 24) as engine:
        assert (engine.info.precision, engine.info.graphs) == ("bfloat16+fp8", True), engine.info.warnings
        assert engine.submit("Hi", max_tokens=8, ignore_eos=True).result().usage.completion_tokens == 8


def test_the_cache_keeps_to_the_memory_fraction(tiny):
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    with Engine(tiny, device="cuda", gpu_memory_fraction=1 - free / total + 0.3) as engine:
        engine.submit("Hi", n=1024, max_tokens=8).result()
        assert free - torch.cuda.mem_get_info()[0] < 0.31 * total
