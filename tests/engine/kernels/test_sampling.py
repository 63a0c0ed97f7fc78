import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from engine.kernels.cpu.kernels import CpuKernels
from engine.kernels.inputs import SamplingBatch
from engine.kernels.noise import choice_key, step_keys
from engine.kernels.reference import Kernels

TUNED, REFERENCE = CpuKernels(torch.get_num_threads()), Kernels()


def batch(rows, temperature, top_k, top_p, keys=None):
    count = len(rows)
    if keys is None:
        keys = step_keys(torch.tensor([choice_key(i % 50, 0) for i in range(count)]), torch.arange(count) // 50)
    options = (torch.as_tensor(value).expand(count).contiguous() for value in (temperature, top_k, top_p))
    return SamplingBatch(rows, *options, keys)


@pytest.mark.parametrize("kernels", [TUNED, REFERENCE], ids=lambda kernels: kernels.name)
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, 0, 1.0), (0.7, 5, 1.0), (1.5, 0, 0.8), (1.0, 9, 0.7)]
)
def test_draws_follow_transformers_distribution(kernels, temperature, top_k, top_p):
    draws, logits = 20_000, torch.randn(1, 21, generator=torch.Generator().manual_seed(0))
    exact = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 21)(None, logits / temperature))[0].softmax(-1)
    tokens = kernels.sample(logits, batch(torch.zeros(draws, dtype=torch.int64), temperature, top_k, top_p))
    counts, kept = tokens.bincount(minlength=21), exact > 0
    assert not counts[~kept].any()
    chi_square = ((counts - exact * draws)[kept].square() / (exact * draws)[kept]).sum()
    assert torch.special.gammaincc((kept.sum() - 1) / 2, chi_square / 2) > 1e-4


def test_the_cpu_draws_the_references_tokens_for_any_mix_of_options():
    torch.manual_seed(0)
    logits = torch.randn(40, 1003) * 3
    logits[:, ::7] = -torch.inf

    def any_of(*values):
        return torch.tensor(values)[torch.randint(len(values), (600,))]

    rows = torch.randint(40, (600,))
    mixed = batch(rows, any_of(0, 1e-5, 0.5, 1, 50), any_of(0, 1, 20, 5000), any_of(0, 0.3, 0.95, 1))
    tokens = TUNED.sample(logits, mixed)
    assert tokens.equal(REFERENCE.sample(logits, mixed))
    assert logits[rows, tokens].isfinite().all()


def test_neighbouring_seeds_share_no_choice():
    assert len({choice_key(seed, choice) for seed in range(30) for choice in range(30)}) == 900
