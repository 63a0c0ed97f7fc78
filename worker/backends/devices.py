"""Chooses a worker's GPUs, or the CPU, when --device is not given."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from engine.gpu_discovery import find_gpus, gpu_maker
from fleet.errors import InputError, UnavailableError
from fleet.local.locks import hold, try_hold
from fleet.wording import plural

log = logging.getLogger(__name__)


def list_devices(strict: bool = False) -> list[str]:
    """The GPUs that torch can use, or else the CPU. A GPU that cannot be used always gets a warning or an error."""
    if gpu_maker() is None:
        return ["cpu"]  # This is known without the seconds that importing torch takes.
    import torch

    gpus = find_gpus()
    if gpus.usable:
        for problem in gpus.problems:
            log.warning(problem)
        return gpus.usable
    if gpus.problems:
        problems = " ".join(gpus.problems)
        # With a driver and a CUDA build of torch, the GPU was surely meant to work.
        if strict or torch.cuda.device_count():
            raise UnavailableError(f"{problems} To use the CPU instead, set TOKENMILL_DEVICE=cpu.", code="gpu_unusable")
        log.warning("THE MODEL RUNS ON THE CPU. %s If the CPU is what you want, set TOKENMILL_DEVICE=cpu.", problems)
    return ["cpu"]


@contextmanager
def reserve_devices(cache: Path, count: int, strict: bool) -> Iterator[str]:
    """Reserve the first `count` GPUs that no other worker holds, and give their names, separated by commas.

    A reservation is a file lock in the cache folder, so identical containers that share it each get their own GPUs.
    A machine without a usable GPU gives "cpu".
    """
    devices = list_devices(strict)
    if devices == ["cpu"]:
        yield "cpu"
        return
    if count > len(devices):
        raise InputError(
            f"--stages {count} needs {plural(count, 'GPU')}, but this machine has only {len(devices)} that can be used."
            " Lower --stages, or name the devices with --device.",
            code="too_few_gpus",
        )
    lock_folder = cache / "devices"
    lock_folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as locks:
        # One worker chooses at a time. Otherwise two workers could each get a part of what one of them needs.
        with hold(lock_folder / "choosing"):
            reserved = _lock_free_gpus(devices, count, lock_folder, locks)
            if len(reserved) < count:
                locks.close()
                raise UnavailableError(
                    f"This worker needs {plural(count, 'free GPU')}, but other workers hold"
                    f" {len(devices) - len(reserved)} of this machine's {len(devices)}."
                    " Stop them with `fleet down`, or share a GPU by naming it with --device.",
                    code="no_free_gpu",
                )
        yield ",".join(reserved)


def _lock_free_gpus(gpus: list[str], count: int, lock_folder: Path, locks: ExitStack) -> list[str]:
    """Lock up to `count` of the GPUs, and return their names. Closing `locks` frees them."""
    import torch

    reserved: list[str] = []
    for gpu in gpus:
        if len(reserved) >= count:
            break
        uuid = torch.cuda.get_device_properties(gpu).uuid
        lock = try_hold(lock_folder / str(uuid))
        if lock:
            locks.enter_context(lock)
            reserved.append(gpu)
    return reserved
