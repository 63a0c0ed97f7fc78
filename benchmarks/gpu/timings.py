"""Each kernel's time, beside torch's own and beside the least that the card's peaks allow."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu.attention_work import AttentionWork, attention_cases
from benchmarks.gpu.machine import Machine
from benchmarks.kernel_checks import REFERENCE, sampling_batch
from engine.config import BLOCK_TOKENS
from engine.kernels.inputs import KvShape, Rotary
from engine.model.paged.inputs import InputBuffer, Tokens


@dataclass(frozen=True, slots=True)
class _Race:
    name: str
    ours: Callable[[], object]
    torchs: Callable[[], object]
    moved_bytes: int
    flops: float = 0


def time_kernels(machine: Machine) -> None:
    peaks = machine.peaks()
    print(f"{'Microseconds':58}{'ours':>10}{'torch':>10}{'limit':>10}  share of the limit")
    for races in (_attention, _cache_write, _rows, _sampling, _products):
        for race in races(machine):
            ours_s = machine.seconds(race.ours)
            torchs_s = machine.seconds(race.torchs)
            limit_s = max(race.flops / peaks.flops_s, race.moved_bytes / peaks.bytes_s)
            times = "".join(f"{seconds * 1e6:10,.0f}" for seconds in (ours_s, torchs_s, limit_s))
            print(f"{race.name:58}{times}  {limit_s / ours_s:.0%}")


def _random(machine: Machine, *size: int) -> Tensor:
    return torch.randn(size, dtype=machine.dtype, device=machine.device)


def _attention(machine: Machine) -> Iterator[_Race]:
    """Against SDPA, which gets each sequence's keys in one piece."""
    for head_size in (16,) if machine.smoke else (64, 128, 256):
        for case in attention_cases(machine.smoke).values():
            work = AttentionWork(machine, case, head_size)
            ours = partial(work.run, machine.kernels())
            sdpa = partial(work.run_sdpa, *work.unpaged())
            yield _Race(f"attention, heads of {head_size}, {case}", ours, sdpa, work.moved_bytes, work.flops)


def _cache_write(machine: Machine) -> Iterator[_Race]:
    tokens, heads, kv_heads, size = (16, 2, 1, 16) if machine.smoke else (8192, 32, 8, 128)
    device = torch.device(machine.device)
    blocks = tokens // BLOCK_TOKENS
    buffer = InputBuffer(1, blocks, tokens, True, device)
    buffer.set_block_tables([(0, range(blocks))])
    buffer.fill(Tokens(np.arange(tokens), np.zeros(tokens, int), np.arange(tokens)), tokens)
    batch = buffer.views(tokens).batch
    kernels = machine.kernels()
    pages = kernels.new_pages(blocks, KvShape(kv_heads, size, size), machine.dtype, device)
    projected = _random(machine, tokens, heads + 2 * kv_heads, size)
    query, key, value = projected.split([heads, kv_heads, kv_heads], 1)
    angles = _random(machine, tokens, size // 2).repeat(1, 2)
    rotary = Rotary(angles.cos(), angles.sin())

    def by_torch() -> None:
        """As transformers rotates, and then a plain copy."""
        unrotated = projected[:, : heads + kv_heads]
        low, high = unrotated.chunk(2, dim=-1)
        rotated = unrotated * rotary.cos[:, None] + torch.cat((-high, low), dim=-1) * rotary.sin[:, None]
        pages.keys.view_as(key).copy_(rotated[:, heads:])
        pages.values.view_as(value).copy_(value)

    ours = partial(kernels.store, query, key, value, rotary, pages, batch)
    yield _Race(f"RoPE and cache write, {tokens} tokens", ours, by_torch, 2 * projected.nbytes)


def _rows(machine: Machine) -> Iterator[_Race]:
    tokens, width, inner = (4, 32, 64) if machine.smoke else (8192, 4096, 14336)
    kernels = machine.kernels()
    x = _random(machine, tokens, width)
    residual = _random(machine, tokens, width)
    weight = _random(machine, width)
    yield _Race(
        f"sum and norm, {tokens} x {width}",
        lambda: kernels.rms_norm(x, weight, 1e-5, residual),
        lambda: functional.rms_norm(x.add_(residual), [width], weight, 1e-5),
        4 * x.nbytes,
    )
    gate_and_up = _random(machine, tokens, 2 * inner)
    yield _Race(
        f"gated SiLU, {tokens} x {inner}",
        lambda: kernels.gated_silu(gate_and_up),
        lambda: REFERENCE.gated_silu(gate_and_up),
        gate_and_up.nbytes * 3 // 2,
    )


def _sampling(machine: Machine) -> Iterator[_Race]:
    """torch's draw has no top-k or top-p, which would need a sort."""
    count, vocab_size = (2, 300) if machine.smoke else (1024, 128256)
    logits = 3 * _random(machine, count, vocab_size)
    rows = torch.arange(count, device=machine.device)

    def draw() -> Tensor:
        weights = logits.softmax(-1, dtype=torch.float32)
        return (weights / torch.empty_like(weights).exponential_()).argmax(-1)

    variants: list[tuple[str, float, int, float, Callable[[], Tensor]]] = [
        ("greedy", 0.0, 0, 1.0, lambda: logits.argmax(-1)),
        ("top-p 0.95", 0.8, 0, 0.95, draw),
        ("top-k 50", 0.8, 50, 1.0, draw),
    ]
    for name, temperature, top_k, top_p, by_torch in variants:
        ours = partial(machine.kernels().sample, logits, sampling_batch(rows, temperature, top_k, top_p))
        yield _Race(f"sampling, {name}, {count} x {vocab_size}", ours, by_torch, logits.nbytes)


def _products(machine: Machine) -> Iterator[_Race]:
    """Against torch's unquantised product. Tensor cores do twice as many operations in fp8 as in 16 bits."""
    if not machine.has_fp8:
        return
    inputs, outputs = (32, 64) if machine.smoke else (4096, 28672)
    weight = _random(machine, outputs, inputs)
    project = machine.kernels(quantize=True).projection(weight, None)
    for tokens in (4,) if machine.smoke else (16, 1024, 8192):
        x = _random(machine, tokens, inputs)
        yield _Race(
            f"fp8 product, {tokens} x {inputs} x {outputs}",
            partial(project, x),
            partial(functional.linear, x, weight),
            moved_bytes=weight.numel() + tokens * (inputs + outputs) * x.itemsize,
            flops=tokens * weight.numel(),
        )
