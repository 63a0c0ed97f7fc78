"""A background process that any later command can find and stop."""

import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fleet.errors import UnavailableError
from fleet.local.home import Home
from fleet.local.locks import hold, is_held

_POLL_S = 0.01


def own_command(package: str, *arguments: str) -> list[str]:
    """-P keeps a user's own engine.py or worker.py in the working folder from being imported."""
    return [sys.executable, "-P", "-m", package, *arguments]


def last_lines(path: Path, count: int) -> list[str]:
    with path.open(errors="replace") as file:
        return [line.rstrip("\n") for line in deque(file, maxlen=count)]


class Daemon:
    """The process inherits a lock on its pid file, so a reused pid or a zombie is never taken for it."""

    def __init__(self, home: Home, name: str) -> None:
        self.name = name
        self.log = home.logs / f"{name}.log"
        self.child: subprocess.Popen[bytes] | None = None
        self._pid_file = home.pids / name

    @property
    def pid(self) -> int | None:
        """None unless it runs."""
        if self._pid_file.exists() and is_held(self._pid_file) and (pid := self._pid_file.read_text()):
            return int(pid)
        return None

    def start(self, command: Sequence[str | Path], stdin: int = subprocess.DEVNULL, **options: Any) -> None:
        """Call this under the home's control lock. In its own session, the process is spared Ctrl-C."""
        with hold(self._pid_file) as lock, self.log.open("ab") as log:
            lock.truncate(0)
            self.child = subprocess.Popen(
                command,
                stdin=stdin,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,
                **options,
            )
            lock.write(b"%d" % self.child.pid)

    def wait_until(self, ready: Callable[[], object]) -> None:
        while not ready():
            if not self.pid:
                raise UnavailableError(self.last_words())
            time.sleep(_POLL_S)

    def last_words(self) -> str:
        lines = "".join(f"\n  {line}" for line in last_lines(self.log, 4))
        return f"{self.name} has stopped. {self.log} ends with:{lines}"

    def signal(self, number: int) -> None:
        if pid := self.pid:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def join(self, patience_s: float = 40) -> None:
        """Wait for the process to end, and kill it if it takes too long."""
        deadline = time.monotonic() + patience_s
        while self.pid and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        self.signal(signal.SIGKILL)
        if self.child:
            self.child.communicate()


def stop_all(daemons: Sequence[Daemon]) -> None:
    for daemon in daemons:
        daemon.signal(signal.SIGTERM)
    for daemon in daemons:
        daemon.join()
