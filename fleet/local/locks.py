"""File locks, which work between threads as well as between processes.

The system frees a lock when its holder dies, however it dies.
"""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


@contextmanager
def locked(path: Path, *, shared: bool = False) -> Iterator[IO[bytes]]:
    """Wait for the lock, and hold it until the block ends, even if this process forks meanwhile."""
    file = hold(path, shared=shared)
    try:
        yield file
    finally:
        release(file)


def hold(path: Path, *, shared: bool = False) -> IO[bytes]:
    """Wait for the lock. It lasts until the file is closed, both here and in every child that has inherited it."""
    file = path.open("ab")
    fcntl.flock(file, _lock_mode(shared))
    return file


def try_hold(path: Path, *, shared: bool = False) -> IO[bytes] | None:
    """Like `hold`, but return None instead of waiting."""
    file = path.open("ab")
    try:
        fcntl.flock(file, _lock_mode(shared) | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def release(file: IO[bytes]) -> None:
    """Give a lock up and close its file. Closing alone would leave it held by any child that was forked meanwhile."""
    fcntl.flock(file, fcntl.LOCK_UN)
    file.close()


def is_held(path: Path) -> bool:
    """Whether someone holds the lock exclusively."""
    probe = try_hold(path, shared=True)
    if probe is None:
        return True
    release(probe)
    return False


def _lock_mode(shared: bool) -> int:
    return fcntl.LOCK_SH if shared else fcntl.LOCK_EX
