"""The least time that a case can take on this device, from the workload alone."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from os.path import commonprefix

import torch

from benchmarks.workloads import Case


@dataclass(frozen=True, slots=True)
class Peaks:
    flops_s: float
    bytes_s: float


def measure_peaks(device: str, dtype: torch.dtype, side: int) -> Peaks:
    """A product of two square matrices, and a copy of 16 of them, which no cache holds."""
    left, right = torch.randn(2, side, side, dtype=dtype, device=device)
    source, target = torch.ones(2, 16, side, side, dtype=dtype, device=device)
    product_s = _best_time(lambda: left @ right)
    # On some processors torch's product is well below the peak, which would flatter the share.
    if device == "cpu" and dtype == torch.float32:
        from engine.kernels.cpu.kernels import CpuKernels

        project = CpuKernels(torch.get_num_threads()).projection(right, None)
        product_s = min(product_s, _best_time(lambda: project(left)))
    return Peaks(2 * side**3 / product_s, 2 * source.nbytes / _best_time(lambda: target.copy_(source)))


def necessary(case: Case, item_bytes: int) -> tuple[int, int]:
    """FLOPs and bytes. A prefix that prompts share is computed once, and read once for each position of output."""
    c = case.config
    heads, kv_heads, size = c["num_attention_heads"], c["num_key_value_heads"], c["head_dim"]
    layers, width = c["num_hidden_layers"], c["hidden_size"]
    body = layers * width * (2 * size * (heads + kv_heads) + 3 * c["intermediate_size"])
    head = width * c["vocab_size"]

    # Longest output first, so that a shared token is charged to the job that needs it for most steps.
    jobs = sorted(case.jobs, key=lambda job: -job.max_tokens)
    computed = logits = pairs = keys_read = 0
    for index, job in enumerate(jobs):
        length, later = len(job.prompt), job.max_tokens - 1
        related = (other.prompt for other in jobs[:index] if other.prompt[0] == job.prompt[0])
        shared = max((len(commonprefix([job.prompt, prompt])) for prompt in related), default=0)  # noqa: RUF071
        computed += length - shared + job.n * later
        logits += 1 + job.n * later
        pairs += _triangle(length) - _triangle(shared) + job.n * (later * length + _triangle(later))
        keys_read += later * (length - shared) + job.n * _triangle(later)
    flops = 2 * (body * computed + head * logits) + 4 * layers * heads * size * pairs
    items = (body + head) * jobs[0].max_tokens + 2 * layers * kv_heads * size * (computed + keys_read)
    return flops, items * item_bytes


def roofline_s(case: Case, item_bytes: int, peaks: Peaks) -> float:
    flops, moved = necessary(case, item_bytes)
    return max(flops / peaks.flops_s, moved / peaks.bytes_s)


def _triangle(count: int) -> int:
    return count * (count + 1) // 2


def _best_time(work: Callable[[], torch.Tensor]) -> float:
    def once(repeats: int = 10) -> float:
        started = time.perf_counter()
        for _ in range(repeats):
            result = work()
        result.flatten()[0].item()  # waits for the device
        return (time.perf_counter() - started) / repeats

    return min(once() for _ in range(4))
