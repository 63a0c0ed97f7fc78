"""TOKENMILL_HOME: where the local data, logs and locks lie."""

import os
import stat
from hashlib import blake2b
from pathlib import Path
from typing import IO

from fleet.errors import UnavailableError
from fleet.local.locks import hold


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.logs = self.path / "logs"
        self.pids = self.path / "pids"
        # A socket's path has about 100 bytes at most, which a home's path may pass.
        digest = blake2b(bytes(self.path), digest_size=8).hexdigest()
        self.sockets = Path(f"/tmp/tokenmill-{os.geteuid()}-{digest}")
        try:
            for folder in (self.path, self.logs, self.pids):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise UnavailableError(
                f"Cannot use {self.path}: {error.strerror}. Set TOKENMILL_HOME to a folder of your own."
            ) from error

    def control(self) -> IO[bytes]:
        """The lock under which processes are started and servers stopped."""
        return hold(self.path / "control.lock")

    def make_sockets_folder(self) -> None:
        self.sockets.mkdir(mode=0o700, exist_ok=True)
        found = self.sockets.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise UnavailableError(f"{self.sockets} belongs to another user. Remove it, or change TOKENMILL_HOME.")
        if os.geteuid() == 0:
            self.sockets.chmod(0o711)  # Postgres, as nobody, must reach its own folder inside.
