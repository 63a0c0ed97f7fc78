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
_STOP_TIMEOUT_S = 40
_LOG_LINES_SHOWN = 4


class Daemon:
    """A named background process of a home, with a log and a pid file.

    The process inherits a lock on its pid file, and counts as running only while that is held. So neither a zombie nor
    another process that has got the same pid is ever taken for it.
    """

    def __init__(self, home: Home, name: str) -> None:
        self.name = name
        self.log = home.logs / f"{name}.log"
        self.child: subprocess.Popen[bytes] | None = None
        """The process, if this object has started it."""
        self._home = home
        self._pid_file = home.pids / name

    @property
    def pid(self) -> int | None:
        """The process's id, or None if it is not running."""
        if not self._pid_file.exists() or not is_held(self._pid_file):
            return None
        text = self._pid_file.read_text()
        return int(text) if text else None

    def start(self, command: Sequence[str | Path], stdin: int = subprocess.DEVNULL, **options: Any) -> None:
        """Start the process, with these further `options` for Popen. Call this under the home's control lock."""
        with hold(self._pid_file) as pid_file, self.log.open("ab") as log:
            pid_file.truncate(0)
            self.child = subprocess.Popen(
                command,
                stdin=stdin,
                stdout=log,
                stderr=log,
                pass_fds=[pid_file.fileno()],
                start_new_session=True,  # Ctrl-C in the terminal must not reach it.
                **options,
            )
            try:
                os.write(pid_file.fileno(), str(self.child.pid).encode())
            except OSError:
                # Without its pid on file, no command could ever stop the process.
                self.child.kill()
                self.child.wait()
                raise

    def wait_until(self, ready: Callable[[], object]) -> None:
        """Wait until `ready` returns something true. If the process exits first, raise the end of its log."""
        while not ready():
            if not self.pid:
                raise self.exit_error("server_exited")
            time.sleep(_POLL_S)

    def exit_error(self, code: str, line_count: int = _LOG_LINES_SHOWN) -> UnavailableError:
        """The error that says that the process has exited, with the end of its log."""
        lines = [f"{self.name} has stopped. Its log, {self.log}, ends with:"]
        lines += [f"  {line}" for line in self.last_log_lines(line_count)]
        return self._home.name_full_disk(UnavailableError("\n".join(lines), code=code))

    def last_log_lines(self, count: int) -> list[str]:
        with self.log.open(errors="replace") as file:
            return [line.rstrip("\n") for line in deque(file, maxlen=count)]

    def send_signal(self, number: int) -> int | None:
        """Signal the process if it is running, and return its pid."""
        pid = self.pid
        if pid:
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        return pid

    def wait_for_exit(self, pid: int | None, timeout_s: float) -> None:
        """Wait until the process with this pid has exited, and kill it if that takes too long.

        Another thread or command may start a new process under the same name meanwhile. That one is left alone.
        """
        deadline = time.monotonic() + timeout_s
        while pid and self.pid == pid:
            if time.monotonic() >= deadline:
                self.send_signal(signal.SIGKILL)
                break
            time.sleep(_POLL_S)
        if self.child:
            if self.child.stdin:
                self.child.stdin.close()
            self.child.wait()


def stop_all(
    daemons: Sequence[Daemon], signal_number: int = signal.SIGTERM, timeout_s: float = _STOP_TIMEOUT_S
) -> None:
    """Ask all the processes to stop at once, and then wait for each."""
    pids = [daemon.send_signal(signal_number) for daemon in daemons]
    for daemon, pid in zip(daemons, pids, strict=True):
        daemon.wait_for_exit(pid, timeout_s)


def own_command(package: str, *arguments: str) -> list[str]:
    """The command line that runs one of Tokenmill's own programs with this Python."""
    # -P keeps a user's own engine.py or worker.py in the working folder from being imported.
    return [sys.executable, "-P", "-m", package, *arguments]
