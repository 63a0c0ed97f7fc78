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
_OLDEST_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA
_TORCH_BUILDS = "https://pytorch.org/get-started/locally/"


@dataclass(frozen=True, slots=True)
class Gpus:
    usable: list[str] = field(default_factory=list)
    """Device names, such as cuda:0."""
    problems: list[str] = field(default_factory=list)
    """For whatever cannot be used, the cause and the cure."""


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
    """This takes no memory on any card."""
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
        if torch.version.hip or _has_code_for(10 * major + minor, torch.cuda.get_arch_list()):
            gpus.usable.append(f"cuda:{index}")
        else:
            gpus.problems.append(
                f"torch cannot use the GPU cuda:{index}, {torch.cuda.get_device_name(index)}, because torch"
                f" {torch.__version__} has no code for compute capability {major}.{minor}."
                f" Install a build of torch that has, from {_TORCH_BUILDS}."
            )
    return gpus


def _why_cuda_fails(maker: str, error: Exception) -> str:
    import torch

    platform = "CUDA" if maker == "NVIDIA" else "ROCm"
    built_for = torch.version.cuda if maker == "NVIDIA" else torch.version.hip
    if not built_for:
        return (
            f"torch {torch.__version__} is built without {platform}. Install a {platform} build from {_TORCH_BUILDS}."
        )
    if maker == "NVIDIA":
        needed = int(built_for.split(".")[0])
        driver = f"driver {_OLDEST_DRIVER[needed]} or later" if needed in _OLDEST_DRIVER else "latest driver"
        supported = _driver_cuda_major()
        if supported is None:
            return f"its driver is missing. Install NVIDIA's {driver}, or start the container with --gpus all."
        if supported < needed:
            return (
                f"torch {torch.__version__} needs CUDA {needed} and the driver supports only CUDA {supported}."
                f" Install NVIDIA's {driver}, or a build of torch for CUDA {supported} from {_TORCH_BUILDS}."
            )
    reason = str(error).strip().splitlines()[0]
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        cure = f"Check that CUDA_VISIBLE_DEVICES, which is {os.environ['CUDA_VISIBLE_DEVICES']!r}, names a card"
    else:
        cure = f"Check that {'nvidia-smi' if maker == 'NVIDIA' else 'rocm-smi'} works for this user"
    return f"{platform} does not start ({reason}). {cure}."


def _driver_cuda_major() -> int | None:
    """The newest major version of CUDA that NVIDIA's driver supports, or None without a driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000 or None


def _has_code_for(capability: int, architectures: list[str]) -> bool:
    """Machine code (sm_80) runs on later cards of its own generation. PTX (compute_80) runs on every later card."""
    for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(architectures)):
        if int(number) <= capability and (kind == "compute" or int(number) // 10 == capability // 10):
            return True
    return False
