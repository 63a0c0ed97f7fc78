"""Which device a worker takes when none is named."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fleet.errors import InputError, UnavailableError
from fleet.local.locks import hold, try_hold

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA, WSL, AMD


def list_devices() -> list[str]:
    if not any(Path(driver).exists() for driver in _GPU_DRIVERS):
        return ["cpu"]  # Known without the seconds that importing torch takes.
    import torch

    return [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cpu"]


@contextmanager
def free_devices(cache: Path, count: int) -> Iterator[str]:
    """The first GPUs that no other worker holds, so that identical containers each get their own."""
    devices = list_devices()
    if devices == ["cpu"]:
        yield "cpu"
        return
    if count > len(devices):
        raise InputError(f"{count} stages need as many GPUs, and this machine has {len(devices)}.")
    import torch

    folder = cache / "devices"
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as locks:
        held: list[str] = []
        with hold(folder / "choosing"):  # Or two workers could each get a part of what one needs.
            for device in devices:
                if len(held) < count and (
                    lock := try_hold(folder / str(torch.cuda.get_device_properties(device).uuid))
                ):
                    locks.enter_context(lock)
                    held.append(device)
            if len(held) < count:
                locks.close()
        if len(held) == count:
            yield ",".join(held)
            return
    raise UnavailableError("Too few GPUs are free. Stop a worker with `fleet down`, or share a GPU with --device.")
