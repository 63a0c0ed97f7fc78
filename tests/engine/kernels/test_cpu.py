"""Each CPU kernel against the reference."""

import pytest
import torch
from torch.testing import assert_close

from engine.kernels.cpu.kernels import CpuKernels
from tests.engine.kernels import checks

TUNED = CpuKernels(torch.get_num_threads())


@pytest.mark.parametrize("shape", [(9, 3, 64, 64), (4, 4, 8, 8), (5, 1, 40, 24)])
@pytest.mark.parametrize("extra", checks.EXTRAS)
def test_attention_over_ragged_steps_and_scattered_blocks(shape, extra):
    checks.check_attention(TUNED, shape, extra)


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 4, 5, 6, 7, 200])
@pytest.mark.parametrize("stored_as", [torch.float32, torch.bfloat16])
def test_projection(rows, stored_as):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(53, 700).to(stored_as).float(), torch.randn(53), torch.randn(1, rows, 700)
    assert_close(TUNED.projection(weight, bias)(x), x @ weight.T + bias, atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("width", [8, 64, 75])
def test_norm_and_activation(width):
    checks.check_rows(TUNED, width)


def test_sampling_gives_the_references_tokens_for_any_mix_of_options():
    checks.check_sampling(TUNED, 600, 1003)
