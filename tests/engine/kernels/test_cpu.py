"""Each CPU kernel against the reference."""

import os
import platform
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from benchmarks.kernel_checks import layers as checks
from engine.kernels.cpu import matmul, packing, processor
from engine.kernels.cpu.kernels import CpuKernels
from engine.kernels.cpu.linear import CpuLinearMethod
from engine.kernels.inputs import AttentionSpec
from engine.kernels.linear import Activation, Linear, LinearParameters
from engine.model.layers.kv_cache import KvCache, PagedPass
from engine.model.paged.inputs import InputBuffer, Tokens
from tests.harness import ROOT

THREADS = torch.get_num_threads()
TUNED = CpuKernels(THREADS)

needs_amx = pytest.mark.skipif(not processor.enable_amx(), reason="needs AMX")
needs_dot = pytest.mark.skipif(not processor.HAS_BFLOAT16_DOT, reason="needs AVX512-BF16")
with_and_without_amx = pytest.mark.parametrize("amx", [False, pytest.param(True, marks=needs_amx)])


def linear(panel_format, weight, bias=None, activation=None):
    return Linear(LinearParameters(weight, bias), CpuLinearMethod(panel_format, THREADS, activation))


def relative_error(found, expected):
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.mark.parametrize("shape", [(9, 3, 64, 64), (4, 4, 8, 8), (5, 1, 40, 24)])
@pytest.mark.parametrize("extra", [*checks.EXTRAS, checks.LOOKING_AHEAD, checks.RELATIVE_BIAS])
def test_attention_over_ragged_steps_and_scattered_blocks(shape, extra):
    checks.check_attention(TUNED, shape, extra)


@with_and_without_amx
@pytest.mark.parametrize("shape", [(9, 3, 64, 64), (4, 4, 8, 8), (8, 1, 80, 72), (2, 1, 512, 512)])
def test_attention_over_a_cache_of_bfloat16s(shape, amx):
    kernels = CpuKernels(THREADS, torch.bfloat16, allow_amx=amx)
    for extra in checks.EXTRAS:
        checks.check_attention(kernels, shape, extra, torch.bfloat16)
        checks.check_long_sequence(kernels, shape, extra, torch.bfloat16)


@with_and_without_amx
def test_a_block_that_another_sequence_filled_with_nan_does_not_spoil_its_next_owner(amx):
    cache = KvCache(CpuKernels(THREADS, torch.bfloat16, allow_amx=amx), blocks=1)
    buffer = InputBuffer(1, 1, 16, with_spans=False, device=torch.device("cpu"))
    buffer.set_block_tables([(0, [0])])
    for tokens, number in ((16, torch.nan), (16, torch.inf), (9, 2.0)):
        positions = np.arange(tokens)
        buffer.fill(Tokens(positions, np.zeros(tokens, int), positions), tokens)
        heads = torch.full((tokens, 1, 8), number)
        found = PagedPass(cache, buffer.views(tokens).batch).attend(heads, heads, heads, AttentionSpec(1.0))
    assert_close(found, heads, atol=0.02, rtol=0)


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 4, 5, 6, 7, 200])
@pytest.mark.parametrize("stored_as", [torch.float32, torch.bfloat16])
def test_a_product_in_float32(rows, stored_as):
    torch.manual_seed(0)
    weight = torch.randn(53, 700).to(stored_as).float()
    bias = torch.randn(53)
    x = torch.randn(1, rows, 700)
    assert_close(TUNED.linear(LinearParameters(weight, bias))(x), x @ weight.T + bias, atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("amx", [pytest.param(False, marks=needs_dot), pytest.param(True, marks=needs_amx)])
def test_a_product_in_bfloat16_rounds_its_inputs_and_nothing_else(amx):
    torch.manual_seed(0)
    for rows, inputs in [(0, 7), (1, 7), (16, 64), (17, 700), (45, 576), (700, 1024)]:
        weight = torch.randn(53, inputs).bfloat16()
        bias = torch.randn(53)
        x = torch.randn(rows, inputs)
        found = linear(partial(packing.bfloat16_panels, for_amx=amx), weight, bias)(x)
        assert_close(found, x.bfloat16().float() @ weight.float().T + bias, atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("outputs", [53, 96])
@pytest.mark.parametrize(
    "panel_format",
    [packing.float_panels, pytest.param(partial(packing.bfloat16_panels, for_amx=True), marks=needs_amx)],
)
def test_a_product_gated_or_added_whether_or_not_its_outputs_fill_whole_panels(outputs, panel_format):
    torch.manual_seed(0)
    weight = (torch.randn(2 * outputs, 70) / 8).bfloat16().float()
    bias = torch.randn(2 * outputs)
    x = torch.randn(13, 70).bfloat16().float()
    gate, up = (x @ weight.T + bias).chunk(2, 1)
    for activation in Activation:
        expected = checks.REFERENCE.activate(x @ weight.T + bias, activation)
        assert_close(linear(panel_format, weight, bias, activation)(x), expected)
    expected = up + gate
    up = up.contiguous()
    matmul.add_projection(up.numpy(), x.numpy(), linear(panel_format, weight[:outputs], bias[:outputs]).packed, THREADS)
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
    found = CpuKernels(THREADS, quantize="int8").linear(LinearParameters(weight))(x)
    assert relative_error(found, x @ weight.T) < 3e-3


@with_and_without_amx
def test_w8a8_gives_what_its_arithmetic_gives_in_torch(amx):
    def rotate_and_round(matrix):
        bits_in_common = torch.arange(64)[:, None] & torch.arange(64)
        hadamard = torch.from_numpy((-1.0) ** np.bitwise_count(bits_in_common.numpy())).float() / 8
        padded = functional.pad(matrix, (0, -matrix.shape[1] % 64))
        rotated = (padded.unflatten(1, (-1, 64)) @ hadamard).flatten(1)
        scales = rotated.abs().amax(1, keepdim=True) / 127
        return (rotated / scales).round() * scales

    torch.manual_seed(0)
    for rows, inputs in [(1, 7), (17, 700), (45, 576)]:
        weight = torch.randn(53, inputs)
        bias = torch.randn(53)
        x = torch.randn(rows, inputs)
        found = linear(partial(packing.w8a8_panels, for_amx=amx), weight, bias)(x)
        assert relative_error(found, rotate_and_round(x) @ rotate_and_round(weight).T + bias) < 2e-3
        assert relative_error(found, x @ weight.T + bias) > 2e-3


@pytest.mark.skipif(not processor.HAS_AVX2, reason="needs AVX2")
def test_w8a8_with_avx2_does_not_overflow_even_when_inputs_equal_weights():
    torch.manual_seed(0)
    for inputs in (7, 64, 700):
        weight = torch.randn(53, inputs)
        # A single number becomes equal ones by the rotation, and equal ones become a single one.
        weight[:7] = torch.eye(7, inputs)
        weight[7] = 1
        x = torch.cat([weight, -weight * 1e6, weight * 1e-9])
        project = linear(packing.avx2_w8a8_panels, weight)
        largest_products = x.norm(dim=1, keepdim=True) * weight.norm(dim=1)
        assert ((project(x) - x @ weight.T).abs() / largest_products).max() < 0.025
        assert not project(torch.zeros(2, inputs)).any()


def test_w8a8_keeps_small_activations_beside_a_huge_one():
    torch.manual_seed(0)
    weight = torch.randn(64, 1024)
    weight[:, 5] = 0
    x = torch.randn(8, 1024)
    x[:, 5] = 100  # Rounded as they are, the others would be off by a quarter.
    found = CpuKernels(THREADS, quantize="w8a8").linear(LinearParameters(weight))(x)
    assert relative_error(found, x @ weight.T) < 0.08


@pytest.mark.parametrize(("name", "features"), [("znver3", "+avx2,+fma,-sse4a,-vaes,-vpclmulqdq"), ("generic", "")])
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
def test_products_on_a_processor_with_narrower_vectors_are_right_and_keep_their_sums_in_registers(
    name, features, tmp_path
):
    # The script reads the assembly for AVX2, which a kernel from a cache cannot show.
    cache = tmp_path if "+avx2" in features else Path(os.environ["NUMBA_CACHE_DIR"], name)
    processor_flags = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(cache)}
    script = r"""if True:
        import re
        import torch
        from engine.kernels.cpu import matmul, processor
        from engine.kernels.cpu.kernels import CpuKernels
        from engine.kernels.cpu.tiles import WIDE
        from engine.kernels.linear import LinearParameters
        assert WIDE == 16
        torch.manual_seed(0)
        weight, x = torch.randn(53, 70).bfloat16().float(), torch.randn(8, 70)
        for quantize, tolerance in ((None, 1e-4), ("int8", 0.5), ("w8a8", 0.6)):
            found = CpuKernels(1, quantize=quantize).linear(LinearParameters(weight))(x)
            assert abs(found - x @ weight.T).max() < tolerance
        if processor.HAS_AVX2:
            assemblies = matmul._multiply_on_thread.inspect_asm().values()
            assert len(assemblies) == 3
            for assembly in assemblies:
                loops = [body for _, body in re.findall(r"(\.LBB\w+):((?:(?!\.LBB).)*)j\w+\s+\1\n", assembly, re.S)]
                full_tiles = [body for body in loops if len(re.findall("vfmadd|vpmadd", body)) >= 12]
                assert full_tiles
                assert not any(re.search(r"ymm\d+, -?\d*\(%r[sb]p\)", body) for body in full_tiles)
    """
    subprocess.run([sys.executable, "-c", script], env=os.environ | processor_flags, cwd=ROOT, check=True)


def test_sampling_gives_the_references_tokens_for_any_mix_of_options():
    checks.check_sampling(TUNED, 600, 1003)
