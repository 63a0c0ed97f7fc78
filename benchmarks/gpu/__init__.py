"""Checks and benchmarks of the GPU path. Start with `check`. None needs a network, weights or servers."""
