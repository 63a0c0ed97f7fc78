"""What a device gets when the operator does not say."""

from importlib.util import find_spec
from pathlib import Path

import torch

from engine.config import EngineConfig
from engine.errors import ModelError, SlowerPathError
from engine.gpus import Gpus, find_gpus
from engine.kernels.disk_cache import use_kernel_cache
from engine.kernels.gpu.tiles import Card, read_tiles
from engine.kernels.reference import Kernels
from engine.model.paged.runner import Limits

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_device(config: EngineConfig) -> tuple[torch.device, list[str]]:
    """The device, and the warnings that the operator should see about it."""
    name = config.device
    gpus = find_gpus() if not name or name.startswith("cuda") else Gpus()
    warnings = []
    if not name:
        warnings += gpus.problems
        if not gpus.usable:
            name = "cpu"
        elif gpus.problems:
            name = gpus.usable[0]
        else:
            name = "cuda"
    if name == "cpu" and gpus.problems:
        if config.strict:
            raise SlowerPathError(config.model, " ".join(gpus.problems).rstrip("."))
        warnings.append("THE MODEL RUNS ON THE CPU, which is far slower. Name the device cpu if that is what you want.")
    try:
        device = torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        if gpus.problems:
            raise ModelError(" ".join(gpus.problems)) from error
        cause = str(error).splitlines()[0]
        raise ModelError(f"Cannot use the device {name!r}; choose another, such as cpu. ({cause})") from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if config.kernels != "reference":
            warnings += slow_card_warnings(describe_card(device))
    return device, warnings


def describe_card(device: torch.device) -> Card:
    """On a CPU, Triton's interpreter gets the tiles of an H100."""
    if device.type != "cuda":
        return Card("Triton's interpreter", capability=90, processors=1)
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.name, 10 * properties.major + properties.minor, properties.multi_processor_count)


def slow_card_warnings(card: Card) -> list[str]:
    if not find_spec("triton"):
        return ["THE TUNED PATH IS OFF, because Triton is not installed. Install the version that torch names."]
    if card.capability < 80:
        return [
            f"ATTENTION IS SLOW on the {card.name}: Triton uses tensor cores only from compute capability 8.0,"
            f" and this card has {card.capability / 10}. Long prompts run far faster on an A10, an L4 or a later card."
        ]
    return []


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

        card = describe_card(device)
        return TritonKernels(card.processors, read_tiles(card), config.quantize == "fp8")
    if device.type == "cpu" and dtype == torch.float32:
        threads = torch.get_num_threads()
        from engine.kernels.cpu.kernels import CpuKernels

        return CpuKernels(threads, config.quantize == "int8")
    return None
