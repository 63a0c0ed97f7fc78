"""Comparisons of any kernels with the reference, on any device."""

import numpy as np
import torch
from torch.testing import assert_close

from engine.kernels.inputs import AttentionSpec, Rotary, SamplingBatch
from engine.kernels.noise import choice_key, step_keys
from engine.kernels.reference import Kernels
from engine.model.cache import KvCache, PagedPass
from engine.model.inputs import InputBuffer, Tokens

REFERENCE = Kernels()
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}
EXTRAS = [{}, {"window": 5}, {"window": 21, "softcap": 3.0}, {"sinks": True}]
# Each step maps slots to their new tokens.
RAGGED = ({2: 37, 0: 1}, {0: 15, 3: 16, 2: 1}, {3: 1, 1: 70, 0: 1, 2: 30}, {1: 1})


def close(found, expected):
    assert_close(found, expected, atol=TOLERANCE[expected.dtype], rtol=5 * TOLERANCE[expected.dtype])


def check_attention(kernels, shape, extra, dtype=torch.float32, device="cpu", steps=RAGGED, table=None, done=None):
    """Runs padded steps over scattered blocks, and returns the last one's batch."""
    torch.manual_seed(0)
    heads, kv_heads, width, value_width = shape

    def random(*size):
        return torch.randn(*size).to(device, dtype)

    spec = AttentionSpec(width**-0.5, **(extra | {"sinks": random(heads)} if "sinks" in extra else extra))
    table = np.random.default_rng(0).permutation(24).reshape(4, 6) if table is None else table
    buffer = InputBuffer(*table.shape, 512, kernels.needs_spans, torch.device(device))
    buffer.add_blocks(tuple(number for where, block in np.ndenumerate(table) for number in (*where, block)))
    caches = KvCache(kernels, table.max() + 1), KvCache(REFERENCE, table.max() + 1)
    done = dict.fromkeys(range(len(table)), 0) | (done or {})
    for step in steps:
        positions = np.concatenate([done[slot] + np.arange(count) for slot, count in step.items()])
        real, size = len(positions), len(positions) + 3
        buffer.fill(Tokens(positions, np.repeat(list(step), list(step.values())), positions), size)
        batch = buffer.views(size).batch
        inputs = random(size, heads, width), random(size, kv_heads, width), random(size, kv_heads, value_width)
        angles = random(size, width // 2).repeat(1, 2)
        rotary = None if "softcap" in extra else Rotary(angles.cos(), angles.sin())
        close(*(PagedPass(cache, batch).attend(*(x.clone() for x in inputs), spec, rotary)[:real] for cache in caches))
        done |= {slot: done[slot] + count for slot, count in step.items()}
    return batch


def check_shared_prefix(kernels, shape, extra, sharers, dtype=torch.float32, device="cpu"):
    """Slot 0 has a prefix of 9 blocks, which `sharers` continue. The last slot shares nothing."""
    table = np.arange((sharers + 2) * 11).reshape(-1, 11)
    table[1:-1, :9] = table[0, :9]
    others = range(1, sharers + 1)
    steps = ({0: 147, sharers + 1: 20}, {1: 17}, {sharers + 1: 1, **dict.fromkeys(others, 1), 0: 2})
    batch = check_attention(kernels, shape, extra, dtype, device, steps, table, dict.fromkeys(others, 144))
    spans = batch.spans.prefixes.table[: int(batch.spans.prefixes.count)]
    assert spans[:, 1].sum() == sharers
    assert (spans[:, 3] == 144).all()


def check_rows(kernels, width, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    x, add, weight = (torch.randn(size).to(device, dtype) for size in ((5, width), (5, width), (width,)))
    close(kernels.rms_norm(x, weight, 1e-2), REFERENCE.rms_norm(x, weight, 1e-2))
    total = x.clone()
    close(kernels.rms_norm(total, weight, 1e-5, add), REFERENCE.rms_norm(x + add, weight, 1e-5))
    close(total, x + add)
    wide = (torch.randn(5, 2 * width) * torch.tensor([0.01, 1, 5, 20, 50])[:, None]).to(device, dtype)
    close(kernels.gated_silu(wide), REFERENCE.gated_silu(wide))


def sampling_batch(rows, temperature, top_k, top_p, min_p=0.0):
    count = len(rows)
    keys = step_keys(np.array([choice_key(i % 50, 0) for i in range(count)]), np.arange(count) // 50)
    options = (torch.as_tensor(value).expand(count).contiguous() for value in (temperature, top_k, top_p, min_p))
    return SamplingBatch(*(column.to(rows.device) for column in (rows, *options, torch.from_numpy(keys))))


def check_sampling(kernels, draws, vocab_size, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    logits = (torch.randn(40, vocab_size) * 3).to(device, dtype)
    logits[:, ::7] = -torch.inf
    logits[0] = logits[0].round()  # ties

    def any_of(*values):
        return torch.tensor(values)[torch.randint(len(values), (draws,))]

    rows = (torch.arange(draws) % 40).to(device)
    cuts = any_of(0, 1, 20, 10**6), any_of(0, 0.3, 0.95, 1), any_of(0, 0, 0.2, 1)
    mixed = sampling_batch(rows, any_of(0, 1e-5, 0.5, 1, 50), *cuts)
    tokens = kernels.sample(logits, mixed)
    assert tokens.equal(REFERENCE.sample(logits, mixed))
    assert logits[rows, tokens].isfinite().all()
