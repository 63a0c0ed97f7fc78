"""The one place from which Triton kernels are launched, so that tests and benchmarks can intercept every launch."""

from typing import Any


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    kernel[grid](*arguments, **constants)
