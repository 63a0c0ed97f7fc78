"""Everything in the kernels that rests on torch's private parts. tests/engine/kernels/test_internals.py guards it.

It assumes that `torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=...)` multiplies a row-major fp8 matrix by a
column-major one, with a scale for each row of the first and for each column of the second.
"""

import torch
from torch import Tensor

FP8_SIZE_MULTIPLE = 16
"""Both sides of an fp8 weight must be multiples of this."""


def fp8_linear(
    x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Return `(x * x_scales) @ (weight * weight_scales).T + bias` as `dtype`. Both scales are float32, [rows, 1]."""
    return torch._scaled_mm(x, weight.T, x_scales, weight_scales.T, bias, out_dtype=dtype)
