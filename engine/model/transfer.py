"""Copies between host and device that do not make the host wait.

torch's allocator of pinned memory reuses a buffer only once the copies from it have run,
so a step may be staged while earlier ones are still queued.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor


def staging(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(count, dtype=dtype, pin_memory=device.type == "cuda")


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def download(tensor: Tensor) -> Callable[[], list[Any]]:
    """Start the copy. The result waits for it alone, and not for steps that were launched after it."""
    if not tensor.is_cuda:
        return tensor.tolist
    host = staging(tensor.numel(), tensor.dtype, tensor.device).view(tensor.shape).copy_(tensor, non_blocking=True)
    copied = torch.cuda.Event()
    copied.record()

    def wait() -> list[Any]:
        copied.synchronize()
        return host.tolist()

    return wait
