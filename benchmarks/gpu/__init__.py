"""The GPU benchmark: `python -m benchmarks.gpu`. It needs no network, weights or servers."""
