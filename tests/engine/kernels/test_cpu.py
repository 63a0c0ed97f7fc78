"""Each CPU kernel against the reference."""

import os
import platform
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from benchmarks import kernel_checks as checks
from engine.kernels.cpu import matmul
from engine.kernels.cpu.kernels import CpuKernels

TUNED = CpuKernels(torch.get_num_threads())


@pytest.mark.parametrize("shape", [(9, 3, 64, 64), (4, 4, 8, 8), (5, 1, 40, 24)])
@pytest.mark.parametrize("extra", checks.EXTRAS)
def test_attention_over_ragged_steps_and_scattered_blocks(shape, extra):
    checks.check_attention(TUNED, shape, extra)


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 4, 5, 6, 7, 200])
@pytest.mark.parametrize("stored_as", [torch.float32, torch.bfloat16])
def test_projection(rows, stored_as):
    torch.manual_seed(0)
    weight = torch.randn(53, 700).to(stored_as).float()
    bias = torch.randn(53)
    x = torch.randn(1, rows, 700)
    assert_close(TUNED.projection(weight, bias)(x), x @ weight.T + bias, atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("outputs", [53, 96])
def test_a_product_gated_or_added_whether_or_not_its_outputs_fill_whole_panels(outputs):
    torch.manual_seed(0)
    weight = torch.randn(2 * outputs, 70) / 8
    bias = torch.randn(2 * outputs)
    x = torch.randn(13, 70)
    gate, up = (x @ weight.T + bias).chunk(2, 1)
    gated = matmul.project(x.numpy(), matmul.pack_gated(weight, bias, quantize=False), gated=True, threads=2)
    assert_close(torch.from_numpy(gated), torch.nn.functional.silu(gate) * up)
    expected = up + gate
    up = up.contiguous()
    matmul.add_projection(
        up.numpy(), x.numpy(), matmul.pack(weight[:outputs], bias[:outputs], quantize=False), threads=2
    )
    assert_close(up, expected)


@pytest.mark.parametrize(("rows", "inputs"), [(1, 7), (13, 700), (2, 40_000)])
def test_int8_is_exact_but_for_the_weights_rounding_and_never_overflows(rows, inputs):
    torch.manual_seed(0)
    weight = torch.randint(-127, 128, (53, inputs)) / 64
    x = torch.randn(rows, inputs)
    weight[:, 0] = 127 / 64  # Every output's scale is then 1 / 64, so no weight is rounded.
    # The first row and the first output make the largest possible sum.
    weight[0] = 127 / 64
    x[0] = 3
    found = CpuKernels(torch.get_num_threads(), quantize=True).projection(weight, None)(x)
    expected = x @ weight.T
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < 3e-3


@pytest.mark.parametrize("processor", ["haswell", "generic"])
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
def test_products_on_a_processor_with_narrower_vectors(processor):
    features = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": "+avx2,+fma" if processor == "haswell" else ""}
    script = """if True:
        import torch
        from engine.kernels.cpu import matmul
        weight, x = torch.randn(53, 70).bfloat16().float(), torch.randn(8, 70)
        for quantize, tolerance in ((False, 1e-4), (True, 0.5)):
            found = matmul.project(x.numpy(), matmul.pack(weight, None, quantize), False, 1)
            assert matmul.WIDE == 16 and abs(found - (x @ weight.T).numpy()).max() < tolerance
    """
    subprocess.run([sys.executable, "-c", script], env=os.environ | features, check=True)


def test_sampling_gives_the_references_tokens_for_any_mix_of_options():
    checks.check_sampling(TUNED, 600, 1003)
