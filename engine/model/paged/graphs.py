"""CUDA graphs: a forward pass is captured once for each bucket of sizes, and then replayed without Python."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

Replay = Callable[[], object]

_SMALL_BUCKET_GAP = 16


def bucket_sizes(max_tokens: int) -> list[int]:
    """Return the sizes to capture. They double up to 16, and past 128 the padding is at most an eighth of a pass."""
    sizes = [1]
    while sizes[-1] < max_tokens:
        size = sizes[-1]
        if size < _SMALL_BUCKET_GAP:
            gap = size
        else:
            power_of_two_below = 2 ** (size.bit_length() - 1)
            gap = max(_SMALL_BUCKET_GAP, power_of_two_below // 8)
        sizes.append(min(max_tokens, size + gap))
    return sizes


class Graphs:
    """A captured forward pass for each bucket.

    Buckets count packed tokens, so a step that mixes prefill with decode fits as well as any other. `forward(size)`
    must read only memory that keeps its address, and `fill_with_padding(size)` must fill that memory. Without CUDA, a
    bucket's pass is simply run again, so that everything but the capture can be tested anywhere.
    """

    def __init__(
        self,
        max_tokens: int,
        fill_with_padding: Callable[[int], None],
        forward: Callable[[int], Tensor],
        device: torch.device,
    ) -> None:
        self._sizes = bucket_sizes(max_tokens)
        fill_with_padding(max_tokens)
        output = torch.empty_like(forward(max_tokens))
        self._output = output

        def run(size: int) -> None:
            output[:size].copy_(forward(size))

        memory_pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._replays: dict[int, Replay] = {}
        for size in reversed(self._sizes):  # The largest comes first, so that the others reuse its memory in the pool.
            fill_with_padding(size)
            run(size)  # This compiles the kernels that the size needs, which cannot happen during a capture.
            replay: Replay = partial(run, size)
            if device.type == "cuda":
                replay = _capture(replay, memory_pool)
            self._replays[size] = replay

    def bucket_for(self, tokens: int) -> int:
        """Return the smallest captured size that holds so many tokens."""
        return self._sizes[bisect_left(self._sizes, tokens)]

    def replay(self, size: int) -> Tensor:
        """Run a bucket's pass. The next replay overwrites the result."""
        self._replays[size]()
        return self._output[:size]


def _capture(run: Replay, memory_pool: Any) -> Replay:
    # A model that makes the host wait cannot be captured. Finding that out during a capture would spoil the stream.
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=memory_pool, capture_error_mode="thread_local"):
        run()
    return graph.replay
