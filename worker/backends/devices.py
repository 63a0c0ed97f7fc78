"""Which device a worker takes when none is named."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from engine.gpus import find_gpus, gpu_maker
from fleet.errors import InputError, UnavailableError
from fleet.local.locks import hold, try_hold

log = logging.getLogger(__name__)


def list_devices(strict: bool = False) -> list[str]:
    """The GPUs that torch can use, or else the CPU. A GPU is never passed over in silence."""
    if gpu_maker() is None:
        return ["cpu"]  # Known without the seconds that importing torch takes.
    import torch

    gpus = find_gpus()
    if gpus.problems and not gpus.usable:
        problems = " ".join(gpus.problems)
        # With a driver and a CUDA build of torch, the GPU was surely meant to work.
        if strict or torch.cuda.device_count():
            raise UnavailableError(f"{problems} To use the CPU instead, set TOKENMILL_DEVICE=cpu.")
        log.warning("THE MODEL RUNS ON THE CPU. %s If the CPU is what you want, set TOKENMILL_DEVICE=cpu.", problems)
    else:
        for problem in gpus.problems:
            log.warning(problem)
    return gpus.usable or ["cpu"]


@contextmanager
def free_devices(cache: Path, count: int, strict: bool) -> Iterator[str]:
    """The first GPUs that no other worker holds, so that identical containers each get their own."""
    devices = list_devices(strict)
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
