"""A temporary file whose failures are expected errors, which name the folder and its disk."""

import io
import os
import tempfile
from pathlib import Path
from typing import Any

from fleet.errors import InputError
from fleet.local.disks import describe_full_disk, is_no_room

_CODE = "temporary_file_failed"


def temporary_file() -> io.BufferedRandom:
    """Open a binary file without a name, as `tempfile.TemporaryFile` does. Any write to it may raise InputError."""
    try:
        with tempfile.TemporaryFile(buffering=0) as file:
            descriptor = os.dup(file.fileno())
    except OSError as error:
        message = f"Cannot make a temporary file: {error.strerror}. Set TMPDIR to a folder on a disk that has room."
        raise InputError(message, code=_CODE) from error
    return io.BufferedRandom(_RawFile(descriptor, "r+"))


class _RawFile(io.FileIO):
    """The file beneath the buffer. Every write reaches it, including those of `seek` and `close`."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            folder = Path(tempfile.gettempdir())
            cause = describe_full_disk(folder) if is_no_room(error) else f"{error.strerror}."
            message = f"Cannot write a temporary file in {folder}. {cause} Set TMPDIR to a folder with more room."
            raise InputError(message, code=_CODE) from error
