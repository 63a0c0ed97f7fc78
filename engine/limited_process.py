"""Calls functions in a child process that has limits on its time, its memory and its stack.

This is for native code, which nothing can interrupt, and whose crash would end the caller. The child starts with the
first call, and serves all later ones until a call kills it. It ends when its stdin closes, even if we are killed.
"""

import atexit
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from engine.limits import OverLimitError
from engine.subprocesses import start_module

_MAX_SECONDS = 1
_MAX_MEGABYTES = 450
_MAX_STACK_BYTES = 4 << 20  # This is half of Linux's default, so what fits here has room to spare elsewhere.
_CAUSE_OF_SIGNAL: dict[int, str] = {
    signal.SIGPROF: f"it takes longer than the limit of {_MAX_SECONDS} s",
    signal.SIGABRT: f"it takes more than the limit of {_MAX_MEGABYTES} MB",
    signal.SIGSEGV: "its parts refer to each other in too long a chain",
}
_ATTEMPTS = 3

_Result = TypeVar("_Result")


class _Child:
    """Threads take turns to use the one child process."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """After a fork, the process and the lock are the parent's."""
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, request: bytes) -> Any:
        """Raise OverLimitError if the request kills the child. If anything else does, ask a new one."""
        with self._lock:
            for _ in range(_ATTEMPTS):
                try:
                    return self._exchange(request)
                except (BrokenPipeError, EOFError, pickle.UnpicklingError):
                    status = self.stop()
                except BaseException:
                    self.stop()  # Otherwise the next caller would get this one's reply.
                    raise
                if -status in _CAUSE_OF_SIGNAL:
                    raise OverLimitError(_CAUSE_OF_SIGNAL[-status])
        raise ChildProcessError(f"The process `python -m {__name__}` keeps ending, with the status {status}.")

    def stop(self) -> int:
        """End the process, and return its exit status."""
        process = self._process
        self._process = None
        if process is None:
            return 0
        with suppress(BrokenPipeError), process:  # Leaving this block closes the pipes.
            process.kill()
        return process.wait()

    def _exchange(self, request: bytes) -> Any:
        if self._process is None:
            self._process = start_module(
                __name__,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the parent to handle.
            )
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(request)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)


_child = _Child()
atexit.register(_child.stop)
os.register_at_fork(after_in_child=_child.forget)


def call_with_limits(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Call a module's function in the child. Raises OverLimitError, or ValueError for whatever the function raises."""
    reply: tuple[_Result, str | None] = _child.ask(pickle.dumps((function, arguments)))
    result, problem = reply
    if problem is not None:
        raise ValueError(problem)
    return result


def _lower_limit(kind: int, limit: int) -> None:
    _, hard_limit = resource.getrlimit(kind)
    if hard_limit != resource.RLIM_INFINITY:
        limit = min(limit, hard_limit)
    resource.setrlimit(kind, (limit, hard_limit))


def _call(function: Callable[..., object], arguments: tuple[object, ...]) -> tuple[object, str | None]:
    signal.setitimer(signal.ITIMER_PROF, _MAX_SECONDS)
    try:
        return function(*arguments), None
    except MemoryError:
        os.abort()  # As Rust does.
    except Exception as error:
        return None, str(error)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _address_space() -> int:
    """The bytes that this process has mapped. A locale archive or a preloaded allocator can be most of them."""
    try:
        pages = Path("/proc/self/statm").read_text().split()[0]
    except OSError:
        return 0
    return int(pages) * resource.getpagesize()


def _serve_parent() -> None:
    _lower_limit(resource.RLIMIT_AS, _address_space() + _MAX_MEGABYTES * 10**6)
    _lower_limit(resource.RLIMIT_STACK, _MAX_STACK_BYTES)
    _lower_limit(resource.RLIMIT_CORE, 0)
    # A process inherits the signals that its parent ignores or blocks.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            pickle.dump(_call(function, arguments), sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve_parent()
