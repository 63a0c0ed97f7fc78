"""File locks. The system frees them when their holder dies, however it dies."""

import fcntl
from pathlib import Path
from typing import IO


def hold(path: Path, *, shared: bool = False) -> IO[bytes]:
    """Wait for the lock. Closing the file gives it up."""
    file = path.open("ab")
    fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
    return file


def try_hold(path: Path, *, shared: bool = False) -> IO[bytes] | None:
    file = path.open("ab")
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def is_held(path: Path) -> bool:
    """Whether someone has the lock to themselves."""
    if file := try_hold(path, shared=True):
        file.close()
    return file is None
