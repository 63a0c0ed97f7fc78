"""What a device gets when the operator does not say."""

from importlib.util import find_spec
from pathlib import Path

import torch

from engine.config import EngineConfig
from engine.errors import ModelError
from engine.kernels.disk_cache import use_kernel_cache
from engine.kernels.reference import Kernels
from engine.model.runner import Limits

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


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
    name = config.dtype or "float32"
    if not config.dtype and device.type == "cuda":
        name = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    if name not in _DTYPES:
        raise ModelError(f"There is no dtype {name!r}; choose one of {', '.join(_DTYPES)}.")
    return _DTYPES[name]


def choose_limits(config: EngineConfig, device: torch.device, context_tokens: int) -> Limits:
    sequences, step_tokens = (1024, 8192) if device.type == "cuda" else (256, 512)
    return Limits(config.max_sequences or sequences, config.step_tokens or step_tokens, context_tokens)


def choose_free_rows(config: EngineConfig, device: torch.device) -> int:
    """The GPU's figure is an H100's FLOP/s over its bytes/s. No card has confirmed it, so there the default is off."""
    if config.stages > 1:
        return 0
    if device.type == "cuda":
        return 256 if config.speculate else 0
    return 0 if config.speculate is False else 6


def _check_quantize(config: EngineConfig, device: torch.device, dtype: torch.dtype) -> None:
    if config.quantize == "int8" and (device.type, dtype, config.kernels) != ("cpu", torch.float32, "tuned"):
        raise ModelError("int8 needs a CPU, float32 and the tuned kernels. On a GPU, quantize to fp8.")
    if config.quantize == "fp8":
        able = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9) and dtype == torch.bfloat16
        if config.kernels != "triton" and not (able and config.kernels == "tuned" and find_spec("triton")):
            raise ModelError(
                "fp8 needs a GPU of compute capability 8.9 or later, bfloat16 and the tuned kernels."
                " On a CPU, quantize to int8."
            )


def tuned_kernels(config: EngineConfig, device: torch.device, dtype: torch.dtype) -> Kernels | None:
    """The imports are here because numba is slow to start, and Triton exists only beside a GPU."""
    _check_quantize(config, device, dtype)
    if config.kernels == "reference":
        return None
    if config.kernel_cache:
        use_kernel_cache(Path(config.kernel_cache))
    if config.kernels == "triton" or (device.type == "cuda" and find_spec("triton")):
        from engine.kernels.gpu.kernels import TritonKernels

        on_gpu = device.type == "cuda"
        processors = torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 1
        return TritonKernels(processors, config.quantize == "fp8")
    if device.type == "cpu" and dtype == torch.float32:
        threads = torch.get_num_threads()
        from engine.kernels.cpu.kernels import CpuKernels

        return CpuKernels(threads, config.quantize == "int8")
    return None
