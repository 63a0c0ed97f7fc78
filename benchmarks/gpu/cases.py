"""The models' shapes and their work. Every choice generates exactly `max_tokens` tokens."""

import random
from typing import Any

from benchmarks.synthetic import shape
from benchmarks.workloads import Case, Job


def cases(smoke: bool) -> list[Case]:
    """A smoke test has the same kinds of work, with every size divided."""
    rng = random.Random(0)

    def small(size: int, divisor: int = 256) -> int:
        return max(2, size // divisor) if smoke else size

    def tokens(count: int) -> tuple[int, ...]:
        return tuple(rng.randrange(256) for _ in range(small(count, 48)))

    def config(kind: str, *sizes: Any) -> dict[str, Any]:
        return shape(kind, 320, 32, 64, 1, (2, 1, 16)) if smoke else shape(kind, *sizes)

    prefix = tokens(700)
    samples = [
        Job(prefix + tokens(rng.randint(40, 80)), small(rng.randint(100, 140)), small(1024), 0.6, 0.95)
        for _ in range(small(16))
    ]
    mixed = [Job(tokens(rng.randint(100, 1024)), small(rng.randint(100, 1024))) for _ in range(small(1024))]
    long = [Job(tokens(1000), small(128)) for _ in range(small(512))]
    return [
        Case(
            "Llama-3.2-1B",
            config("llama", 128256, 2048, 8192, 16, (32, 8, 64)),
            samples,
            "80,000 tokens/s, and then 100,000",
        ),
        Case("Qwen3-0.6B", config("qwen3", 151936, 1024, 3072, 28, (16, 8, 128)), mixed, "65% of the roofline"),
        Case("Llama-3.1-8B", config("llama", 128256, 4096, 14336, 32, (32, 8, 128)), long, "70% of the roofline"),
    ]
