"""Reserves GPUs with file locks in the cache folder, so that identical workers that share it each get their own."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fleet.errors import UnavailableError
from fleet.local.locks import hold, try_hold
from fleet.wording import plural


@contextmanager
def reserve_gpus(cache: Path, devices: Mapping[str, str], count: int) -> Iterator[str]:
    """Reserve the first `count` free GPUs, and give their names, separated by commas. `devices` has each one's UUID."""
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


def _lock_free_gpus(gpus: Mapping[str, str], count: int, lock_folder: Path, locks: ExitStack) -> list[str]:
    """Lock up to `count` of the GPUs, and return their names. Closing `locks` frees them."""
    reserved: list[str] = []
    for gpu, uuid in gpus.items():
        if len(reserved) >= count:
            break
        lock = try_hold(lock_folder / uuid)
        if lock:
            locks.enter_context(lock)
            reserved.append(gpu)
    return reserved
