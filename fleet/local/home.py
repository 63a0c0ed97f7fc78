"""The home: the folder, named by TOKENMILL_HOME, that holds the local servers' data, logs and locks."""

import os
import stat
from contextlib import AbstractContextManager
from hashlib import blake2b
from pathlib import Path
from typing import IO

from fleet.errors import UnavailableError
from fleet.local.locks import locked


class Home:
    """A home's folders. Those inside it are created if they do not exist."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.logs = path / "logs"
        self.pids = path / "pids"
        # The sockets lie outside the home, because a socket's path may have only about 100 bytes.
        digest = blake2b(bytes(path), digest_size=8).hexdigest()
        self.sockets = Path(f"/tmp/tokenmill-{os.geteuid()}-{digest}")
        try:
            for folder in (self.path, self.logs, self.pids):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise UnavailableError(
                f"Cannot use {path} as Tokenmill's home: {error.strerror}. Set TOKENMILL_HOME to a folder of your own.",
                code="home_unusable",
            ) from error

    def control(self) -> AbstractContextManager[IO[bytes]]:
        """The lock under which processes are started and servers are stopped, so that one thread at a time does so."""
        return locked(self.path / "control.lock")

    def make_sockets_folder(self) -> None:
        """Create the folder for the servers' sockets. Anyone can write to /tmp, so check that it is this user's own."""
        self.sockets.mkdir(mode=0o700, exist_ok=True)
        found = self.sockets.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise UnavailableError(
                f"The local servers need the folder {self.sockets} for their sockets, but it belongs to another user."
                " Remove it, or change TOKENMILL_HOME.",
                code="home_unusable",
            )
        if os.geteuid() == 0:
            self.sockets.chmod(0o711)  # Postgres runs as the user nobody, and must reach its own folder inside.
