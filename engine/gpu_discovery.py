"""Finds the GPUs that torch can use, and explains those that it cannot. Importing this does not import torch."""

import ctypes
import os
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path

_NVIDIA_DRIVER_FILES = ("dev/nvidiactl", "usr/lib/wsl/lib/libcuda.so.1")
_AMD_DRIVER_FILE = "dev/kfd"
_NVIDIA_PCI_VENDOR = "0x10de"
_PCI_DISPLAY_CLASS = "0x03"
_OLDEST_DRIVER_FOR_CUDA = {12: 525, 13: 580}
_TORCH_BUILDS = "https://pytorch.org/get-started/locally/"


@dataclass(frozen=True, slots=True)
class Gpus:
    """The GPUs of this machine, as torch sees them."""

    usable: list[str] = field(default_factory=list)
    """Device names, such as cuda:0."""
    problems: list[str] = field(default_factory=list)
    """For each GPU that cannot be used, a message that says why and what to do."""


def gpu_maker(root: Path = Path("/")) -> str | None:
    """NVIDIA or AMD, if this machine has such a GPU. An NVIDIA card is found even without its driver."""
    if any((root / name).exists() for name in _NVIDIA_DRIVER_FILES):
        return "NVIDIA"
    if (root / _AMD_DRIVER_FILE).exists():
        return "AMD"
    for device in root.glob("sys/bus/pci/devices/*"):
        is_nvidia = (device / "vendor").read_text().strip() == _NVIDIA_PCI_VENDOR
        if is_nvidia and (device / "class").read_text().startswith(_PCI_DISPLAY_CLASS):
            return "NVIDIA"
    return None


def find_gpus() -> Gpus:
    """List the usable GPUs, and explain the others. This takes no memory on any GPU."""
    import torch

    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns of the same problems, at great length.
            torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        maker = gpu_maker()
        hidden_on_purpose = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if maker is None or hidden_on_purpose:
            return Gpus()
        cause = _why_cuda_fails(maker, error)
        return Gpus(problems=[f"This machine has an {maker} GPU that torch cannot use, because {cause}"])

    gpus = Gpus()
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        if torch.version.hip or _has_code_for(major, minor, torch.cuda.get_arch_list()):
            gpus.usable.append(f"cuda:{index}")
        else:
            gpus.problems.append(
                f"torch cannot use the GPU cuda:{index}, {torch.cuda.get_device_name(index)}, because torch"
                f" {torch.__version__} has no code for compute capability {major}.{minor}."
                f" Install a build of torch that supports it, from {_TORCH_BUILDS}."
            )
    return gpus


def _why_cuda_fails(maker: str, error: Exception) -> str:
    """The cause, in words that can follow "because", and then a sentence that says what to do."""
    import torch

    if maker == "NVIDIA":
        platform = "CUDA"
        built_for = torch.version.cuda
        status_tool = "nvidia-smi"
    else:
        platform = "ROCm"
        built_for = torch.version.hip
        status_tool = "rocm-smi"
    if not built_for:
        remedy = f"Install a {platform} build from {_TORCH_BUILDS}."
        return f"torch {torch.__version__} is built without {platform}. {remedy}"
    if maker == "NVIDIA":
        driver_problem = _nvidia_driver_problem(torch.__version__, cuda_version=built_for)
        if driver_problem:
            return driver_problem

    reason = str(error).strip().splitlines()[0]
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is None:
        remedy = f"Check that {status_tool} works for this user."
    else:
        remedy = f"Check that CUDA_VISIBLE_DEVICES, which is {visible_devices!r}, names a GPU."
    return f"{platform} does not start ({reason}). {remedy}"


def _nvidia_driver_problem(torch_version: str, cuda_version: str) -> str | None:
    """Explain a driver that is missing, or too old for the version of CUDA that torch was built for."""
    needed = int(cuda_version.split(".")[0])
    driver = "latest driver"
    if needed in _OLDEST_DRIVER_FOR_CUDA:
        driver = f"driver {_OLDEST_DRIVER_FOR_CUDA[needed]} or later"
    supported = _driver_cuda_major()
    if supported is None:
        return f"its driver is missing. Install NVIDIA's {driver}, or start the container with --gpus all."
    if supported < needed:
        return (
            f"torch {torch_version} needs CUDA {needed} and the driver supports only CUDA {supported}."
            f" Install NVIDIA's {driver}, or a build of torch for CUDA {supported} from {_TORCH_BUILDS}."
        )
    return None


def _driver_cuda_major() -> int | None:
    """The newest major version of CUDA that NVIDIA's driver supports, or None without a driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    major = version.value // 1000  # The driver writes CUDA 12.4 as 12040.
    return major or None


def _has_code_for(major: int, minor: int, architectures: list[str]) -> bool:
    """Whether a build of torch for these architectures runs on a GPU with this compute capability.

    Machine code (sm_80) runs on later GPUs of its own generation. PTX (compute_80) runs on every later GPU.
    """
    for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(architectures)):
        built_major, built_minor = divmod(int(number), 10)
        is_new_enough = (major, minor) >= (built_major, built_minor)
        if is_new_enough and (kind == "compute" or major == built_major):
            return True
    return False
