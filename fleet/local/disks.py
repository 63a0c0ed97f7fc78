"""Telling whether a disk is full, and naming it in a message."""

import errno
import shutil
import tempfile
from pathlib import Path

_MEGABYTE = 1_000_000
_NO_ROOM_ERRORS = (errno.ENOSPC, errno.EDQUOT)


def is_no_room(error: OSError) -> bool:
    """Whether a write has failed because the disk is full, or because the user's quota on it is used up."""
    return error.errno in _NO_ROOM_ERRORS


def is_full(folder: Path, needed_bytes: int) -> bool:
    """Whether the folder's disk has less room than is needed, or takes no new file."""
    try:
        if shutil.disk_usage(folder).free < needed_bytes:
            return True
        # Only a write shows that the inodes or a quota are used up.
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(b"\0")
    except OSError as error:
        return is_no_room(error)
    return False


def describe_full_disk(folder: Path) -> str:
    """Return a sentence that names the folder's disk as `df` does, by the place where it is mounted."""
    folder = folder.resolve()
    mount_point = next(path for path in (folder, *folder.parents) if path.is_mount())
    size = shutil.disk_usage(mount_point).total // _MEGABYTE
    return f"The disk that holds {folder} is full, or your quota on it is ({size:,} MB, mounted at {mount_point})."
