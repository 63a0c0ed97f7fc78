"""A small program that runs a command, and ends the command's whole process tree when its own stdin closes.

The worker holds the other end of that pipe. The system closes it however the worker ends, even by SIGKILL.
The guardian exits with the command's status, or with 128 plus the number of the signal that killed the command.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

STOP_TIMEOUT_S = 5
"""How long the command may take to stop after SIGTERM."""
SIGNAL_STATUS_OFFSET = 128

_POLL_S = 0.05
_CANNOT_RUN = 127
# These are options of Linux's prctl.
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def main(command: list[str]) -> int:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans of the tree become this process's children, so none can get away.
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, preexec_fn=_prepare_child)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}.", file=sys.stderr)
        return _CANNOT_RUN
    is_stdin_closed = False
    while child.poll() is None and not is_stdin_closed:
        readable, _, _ = select.select([sys.stdin], [], [], _POLL_S)
        is_stdin_closed = bool(readable)
    _end_tree(child)
    if is_stdin_closed and os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)  # Outside Linux, this is what reaches the orphans.
    status = child.wait()
    return status if status >= 0 else SIGNAL_STATUS_OFFSET - status


def _prepare_child() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # The guardian was born with the signals that stop it blocked.
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _end_tree(child: subprocess.Popen[bytes]) -> None:
    """Ask the command to stop, so that it can free its shared memory, and then kill whatever is left."""
    child.terminate()
    _signal_descendants(signal.SIGCONT)  # A stopped process would not act on SIGTERM.
    _wait_for(lambda: child.poll() is not None)
    _wait_for(lambda: not _signal_descendants(signal.SIGKILL))


def _signal_descendants(number: int) -> bool:
    """Return whether any was alive."""
    was_any_alive = False
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                process.send_signal(number)
                was_any_alive = True
    return was_any_alive


def _wait_for(is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + STOP_TIMEOUT_S
    while not is_done() and time.monotonic() < deadline:
        time.sleep(_POLL_S)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
