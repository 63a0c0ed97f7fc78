"""Each CPU kernel against the reference."""

import pytest
import torch
from torch.testing import assert_close

from engine.kernels.cpu.kernels import CpuKernels
from engine.kernels.inputs import AttentionSpec, Rotary
from engine.kernels.reference import Kernels
from engine.model.cache import KvCache, PagedPass, locate

TUNED, REFERENCE = CpuKernels(torch.get_num_threads()), Kernels()


@pytest.mark.parametrize(("heads", "kv_heads", "width", "value_width"), [(9, 3, 64, 64), (4, 4, 8, 8), (5, 1, 40, 24)])
@pytest.mark.parametrize("extra", [{}, {"window": 5}, {"window": 21, "softcap": 3.0}, {"sinks": True}])
def test_attention_over_ragged_steps_and_scattered_blocks(heads, kv_heads, width, value_width, extra):
    torch.manual_seed(0)
    spec = AttentionSpec(width**-0.5, **(extra | {"sinks": torch.randn(heads)} if "sinks" in extra else extra))
    table = torch.randperm(24, dtype=torch.int32).view(4, 6)
    caches = KvCache(TUNED, 24), KvCache(REFERENCE, 24)
    done = [0, 0, 0, 0]
    for step in ({2: 37, 0: 1}, {0: 15, 3: 16, 2: 1}, {3: 1, 1: 70, 0: 1, 2: 30}, {1: 1}):
        positions = torch.cat([torch.arange(done[slot], done[slot] + count) for slot, count in step.items()]).int()
        batch = locate(positions, torch.tensor(list(step)).int(), torch.tensor(list(step.values())).int(), table)
        shapes = (heads, width), (kv_heads, width), (kv_heads, value_width)
        inputs = [torch.randn(len(positions), *shape) for shape in shapes]
        angles = torch.randn(len(positions), width // 2).repeat(1, 2)
        rotary = Rotary(angles.cos(), angles.sin())
        outputs = [PagedPass(cache, batch).attend(*(x.clone() for x in inputs), spec, rotary) for cache in caches]
        assert_close(*outputs, atol=1e-5, rtol=1e-4)
        for slot, count in step.items():
            done[slot] += count


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 4, 5, 6, 7, 200])
@pytest.mark.parametrize("stored_as", [torch.float32, torch.bfloat16])
def test_projection(rows, stored_as):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(53, 700).to(stored_as).float(), torch.randn(53), torch.randn(1, rows, 700)
    assert_close(TUNED.projection(weight, bias)(x), REFERENCE.projection(weight, bias)(x), atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("width", [8, 64, 75])
def test_norm_and_activation(width):
    torch.manual_seed(0)
    x, add, weight = torch.randn(5, width), torch.randn(5, width), torch.randn(width)
    assert_close(TUNED.rms_norm(x, weight, 1e-2), REFERENCE.rms_norm(x, weight, 1e-2))
    total = x.clone()
    assert_close(TUNED.rms_norm(total, weight, 1e-5, add), REFERENCE.rms_norm(x + add, weight, 1e-5))
    assert_close(total, x + add)
    wide = torch.randn(5, 2 * width) * torch.tensor([0.01, 1, 5, 50, 500])[:, None]
    assert_close(TUNED.gated_silu(wide), REFERENCE.gated_silu(wide))
