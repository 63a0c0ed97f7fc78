"""Forward passes recorded once for each bucket of sizes, and replayed without Python."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

Replay = Callable[[], object]


def bucket_sizes(most_tokens: int) -> list[int]:
    """Past 128 tokens, padding is at most an eighth of a pass."""
    sizes = [1]
    while (size := sizes[-1]) < most_tokens:
        sizes.append(min(most_tokens, size + (size if size < 16 else max(16, 2 ** (size.bit_length() - 4)))))
    return sizes


class Graphs:
    """Buckets count packed tokens, so a step that mixes prompts with running sequences fits as well as any.

    `forward(size)` must read only memory that keeps its address, and `blank(size)` must fill that memory with
    padding. Off CUDA a bucket is simply run again, so that all but the recording can be tested anywhere.
    """

    def __init__(
        self, most_tokens: int, blank: Callable[[int], None], forward: Callable[[int], Tensor], device: torch.device
    ) -> None:
        self._sizes = bucket_sizes(most_tokens)
        blank(most_tokens)
        output = self._output = torch.empty_like(forward(most_tokens))

        def run(size: int) -> None:
            output[:size].copy_(forward(size))

        record = partial(_record, torch.cuda.graph_pool_handle()) if device.type == "cuda" else lambda run: run
        self._replays: dict[int, Replay] = {}
        for size in reversed(self._sizes):  # Largest first, so that the others reuse its memory in the pool.
            blank(size)
            run(size)  # Compiles what this size needs, which cannot happen while recording.
            self._replays[size] = record(partial(run, size))

    def fit(self, tokens: int) -> int:
        return self._sizes[bisect_left(self._sizes, tokens)]

    def replay(self, size: int) -> Tensor:
        """The result lasts until the next replay."""
        self._replays[size]()
        return self._output[:size]


def _record(pool: object, run: Replay) -> Replay:
    # A model that makes the host wait cannot be recorded. Finding that out during a recording would spoil the stream.
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):  # type: ignore[arg-type]
        run()
    return graph.replay
