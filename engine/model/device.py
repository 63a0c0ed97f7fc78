"""What a device gets when the operator does not say."""

import psutil
import torch

from engine.config import EngineConfig
from engine.errors import ModelError
from engine.kernels.reference import Kernels

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_HOST_CACHE_BYTES = 4 << 30


def choose_device(config: EngineConfig) -> torch.device:
    name = config.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise ModelError(f"Cannot use the device {name!r}; choose another, such as cpu. ({cause})") from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def choose_dtype(config: EngineConfig, device: torch.device) -> torch.dtype:
    name = config.dtype or ("bfloat16" if device.type == "cuda" else "float32")
    if name not in _DTYPES:
        raise ModelError(f"There is no dtype {name!r}; choose one of {', '.join(_DTYPES)}.")
    return _DTYPES[name]


def tuned_kernels(config: EngineConfig, device: torch.device, dtype: torch.dtype) -> Kernels | None:
    if config.kernels == "tuned" and device.type == "cpu" and dtype == torch.float32:
        threads = torch.get_num_threads()
        from engine.kernels.cpu.kernels import CpuKernels  # Compiles them, the first time.

        return CpuKernels(threads)
    return None


def cache_budget_bytes(config: EngineConfig, device: torch.device) -> int:
    """Call this once the weights are loaded."""
    if config.kv_cache_bytes:
        return config.kv_cache_bytes
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return int(torch.cuda.mem_get_info(device)[0] * 0.8)
    return min(_HOST_CACHE_BYTES, psutil.virtual_memory().available // 4)
