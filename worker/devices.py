"""Which device a worker takes when none is named."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fleet.errors import UnavailableError
from fleet.local.locks import try_hold

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA, WSL, AMD


def list_devices() -> list[str]:
    if not any(Path(driver).exists() for driver in _GPU_DRIVERS):
        return ["cpu"]  # Known without the seconds that importing torch takes.
    import torch

    return [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cpu"]


@contextmanager
def free_device(cache: Path) -> Iterator[str]:
    """The first GPU that no other worker holds, so that identical containers each get their own."""
    devices = list_devices()
    if devices == ["cpu"]:
        yield "cpu"
        return
    import torch

    folder = cache / "devices"
    folder.mkdir(parents=True, exist_ok=True)
    for device in devices:
        if lock := try_hold(folder / str(torch.cuda.get_device_properties(device).uuid)):
            with lock:
                yield device
            return
    raise UnavailableError("Every GPU has a worker. Stop one with `fleet down`, or share a GPU with --device.")
