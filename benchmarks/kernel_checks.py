"""Comparisons of any kernels with the reference, on any device. Each raises AssertionError if they differ."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.testing import assert_close

from engine.kernels.inputs import SPAN_TOKENS, AttentionMetadata, AttentionSpec, KvShape, Rotary, SamplingBatch
from engine.kernels.noise import choice_key, step_keys
from engine.kernels.reference import Kernels
from engine.model.layers.kv_cache import KvCache, PagedPass
from engine.model.paged.inputs import InputBuffer, Tokens

Heads = tuple[int, int, int, int]
"""Query heads, KV heads, the size of a key, and the size of a value."""
Steps = Sequence[dict[int, int]]
"""Each step maps slots to how many new tokens they have."""

REFERENCE = Kernels()
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}
EXTRAS: list[dict[str, Any]] = [{}, {"window": 5}, {"window": 21, "softcap": 3.0}, {"sinks": True}]
RAGGED: Steps = ({2: 37, 0: 1}, {0: 15, 3: 16, 2: 1}, {3: 1, 1: 70, 0: 1, 2: 30}, {1: 1})


def close(found: Tensor, expected: Tensor) -> None:
    tolerance = TOLERANCE[found.dtype]
    assert_close(found.float(), expected.float(), atol=tolerance, rtol=5 * tolerance)


def close_by_token(found: Tensor, expected: Tensor) -> None:
    """Attention over many keys has small outputs, so each token's error is also held to a share of its own size."""
    close(found, expected)
    errors = (found.float() - expected.float()).flatten(1).norm(dim=1) / expected.float().flatten(1).norm(dim=1)
    assert errors.max() < TOLERANCE[found.dtype], f"a token's output is wrong by {errors.max():.2%}"


def check_attention(
    kernels: Kernels,
    heads: Heads,
    extra: dict[str, Any],
    dtype: torch.dtype = torch.float32,
    device: str = "cpu",
    steps: Steps = RAGGED,
    table: np.ndarray | None = None,
    cached_tokens: dict[int, int] | None = None,
) -> AttentionMetadata:
    """Run padded steps over scattered blocks, and return the last one's batch. The reference computes in float32."""
    torch.manual_seed(0)
    query_heads, kv_heads, width, value_width = heads

    def random(*size: int) -> Tensor:
        return torch.randn(*size).to(device, dtype)

    sinks = random(query_heads) if extra.get("sinks") else None
    spec = AttentionSpec(width**-0.5, extra.get("window"), extra.get("softcap"), sinks)
    if table is None:
        table = np.random.default_rng(0).permutation(24).reshape(4, 6)
    buffer = InputBuffer(len(table), table.shape[1], 512, kernels.needs_spans, torch.device(device))
    buffer.set_block_tables(list(enumerate(table.tolist())))
    cache = KvCache(kernels, int(table.max()) + 1)
    reference_cache = KvCache(REFERENCE, cache.blocks)
    if kernels.needs_spans:  # A GPU's cache is not cleared, so no kernel may use what it has not written.
        pages = cache.pages(0, KvShape(kv_heads, width, value_width), random(1))
        pages.keys.fill_(torch.nan)
        pages.values.fill_(torch.nan)

    done = dict.fromkeys(range(len(table)), 0) | (cached_tokens or {})
    for step in steps:
        positions = np.concatenate([done[slot] + np.arange(count) for slot, count in step.items()])
        real = len(positions)
        size = real + 3
        buffer.fill(Tokens(positions, np.repeat(list(step), list(step.values())), positions), size)
        batch = buffer.views(size).batch
        query = random(size, query_heads, width)
        key = random(size, kv_heads, width)
        value = random(size, kv_heads, value_width)
        angles = random(size, width // 2).repeat(1, 2)
        rotary = None if "softcap" in extra else Rotary(angles.cos(), angles.sin())
        expected = PagedPass(reference_cache, batch).attend(query.float(), key.float(), value.float(), spec, rotary)
        found = PagedPass(cache, batch).attend(query, key, value, spec, rotary)
        close_by_token(found[:real], expected[:real])
        done |= {slot: done[slot] + count for slot, count in step.items()}
    return batch


def check_long_sequence(
    kernels: Kernels, heads: Heads, extra: dict[str, Any], dtype: torch.dtype = torch.float32, device: str = "cpu"
) -> None:
    """A prompt of several spans, and then one token. Most of their key tiles need no mask."""
    table = np.random.default_rng(0).permutation(28)[None]
    check_attention(kernels, heads, extra, dtype, device, ({0: 2 * SPAN_TOKENS + 41}, {0: SPAN_TOKENS}, {0: 1}), table)


def check_shared_prefix(
    kernels: Kernels,
    heads: Heads,
    extra: dict[str, Any],
    sharers: int,
    dtype: torch.dtype = torch.float32,
    device: str = "cpu",
) -> None:
    """Slot 0 has a prefix of 9 blocks, which `sharers` continue. The last slot shares nothing."""
    table = np.arange((sharers + 2) * 11).reshape(-1, 11)
    table[1:-1, :9] = table[0, :9]
    others = range(1, sharers + 1)
    steps = ({0: 147, sharers + 1: 20}, {1: 17}, {sharers + 1: 1, **dict.fromkeys(others, 1), 0: 2})
    batch = check_attention(kernels, heads, extra, dtype, device, steps, table, dict.fromkeys(others, 144))
    assert batch.spans
    spans = batch.spans.prefixes.table[: int(batch.spans.prefixes.count)]
    assert spans[:, 1].sum() == sharers
    assert (spans[:, 3] == 144).all()


def check_rows(kernels: Kernels, width: int, dtype: torch.dtype = torch.float32, device: str = "cpu") -> None:
    torch.manual_seed(0)
    x, add, weight = (torch.randn(size).to(device, dtype) for size in ((5, width), (5, width), (width,)))
    close(kernels.rms_norm(x, weight, 1e-2), REFERENCE.rms_norm(x, weight, 1e-2))
    total = x.clone()
    close(kernels.rms_norm(total, weight, 1e-5, add), REFERENCE.rms_norm(x + add, weight, 1e-5))
    close(total, x + add)
    wide = (torch.randn(5, 2 * width) * torch.tensor([0.01, 1, 5, 20, 50])[:, None]).to(device, dtype)
    close(kernels.gated_silu(wide), REFERENCE.gated_silu(wide))


def check_fp8(kernels: Kernels, width: int, dtype: torch.dtype = torch.float32, device: str = "cpu") -> None:
    """Rows and outputs of very different sizes, each of which must keep its own scale."""
    torch.manual_seed(0)
    weight = (torch.randn(32, width) * torch.logspace(-4, 4, 32)[:, None]).to(device, dtype)
    x = (torch.randn(1, 3, width) * torch.tensor([1e-3, 1, 1e4])[:, None]).to(device, dtype)
    expected = x.float() @ weight.float().T
    typical_size = weight.float().norm(dim=1) * x.float().norm(dim=2, keepdim=True) / width**0.5
    error = ((kernels.projection(weight, None)(x) - expected) / typical_size).abs().max()
    assert 0.02 < error < 0.5, f"the product is wrong by {error:.1%}, which is not what fp8 does"
    close(kernels.projection(weight, None, exact=True)(x), x @ weight.T)


def sampling_batch(rows: Tensor, temperature: Any, top_k: Any, top_p: Any, min_p: Any = 0.0) -> SamplingBatch:
    """Each option is a number, or a tensor with one for each row."""
    count = len(rows)
    keys = step_keys(np.array([choice_key(i % 50, 0) for i in range(count)]), np.arange(count) // 50)
    options = (torch.as_tensor(value).expand(count).contiguous() for value in (temperature, top_k, top_p, min_p))
    return SamplingBatch(*(column.to(rows.device) for column in (rows, *options, torch.from_numpy(keys))))


def check_sampling(
    kernels: Kernels, draws: int, vocab_size: int, dtype: torch.dtype = torch.float32, device: str = "cpu"
) -> None:
    torch.manual_seed(0)
    logits = (torch.randn(40, vocab_size) * 3).to(device, dtype)
    logits[:, ::7] = -torch.inf
    logits[0] = logits[0].round()  # ties

    def any_of(*values: float) -> Tensor:
        return torch.tensor(values)[torch.randint(len(values), (draws,))]

    rows = (torch.arange(draws) % 40).to(device)
    cuts = any_of(0, 1, 20, 10**6), any_of(0, 0.3, 0.95, 1), any_of(0, 0, 0.2, 1)
    mixed = sampling_batch(rows, any_of(0, 1e-5, 0.5, 1, 50), *cuts)
    tokens = kernels.sample(logits, mixed)
    differing = (tokens != REFERENCE.sample(logits, mixed)).nonzero().flatten().tolist()
    assert not differing, f"draws {differing} differ from the reference's"
    assert logits[rows, tokens].isfinite().all()
