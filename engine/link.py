"""The front's end of the step loop: starting it, talking to it and ending it."""

import os
import signal
import subprocess
import threading
from contextlib import suppress
from multiprocessing import Pipe
from queue import SimpleQueue

from engine.config import EngineConfig, ModelInfo
from engine.core.messages import Command, Refusal, Report
from engine.errors import EngineError, ModelError
from engine.processes import start_module


class LoopLink:
    def __init__(self, config: EngineConfig, in_process: bool) -> None:
        if in_process and config.stages > 1:
            raise ModelError("in_process cannot go with stages, each of which is a process.")
        self._connection, far_end = Pipe()
        self._has_stages = config.stages > 1
        self._connection.send(config)
        self._process: subprocess.Popen[bytes] | None = None
        if in_process:
            from engine.serve import serve

            threading.Thread(target=serve, args=(far_end,), name="step-loop", daemon=True).start()
        else:
            # It has its own session, so that Ctrl-C reaches only the caller, who may want to save work.
            with far_end:
                number = far_end.fileno()
                self._process = start_module(
                    "engine.serve", number, stdin=subprocess.PIPE, pass_fds=[number], start_new_session=True
                )
        # The loop reads only between steps. Sending from a thread keeps callers from waiting for it.
        self._outbox: SimpleQueue[Command | None] = SimpleQueue()
        threading.Thread(target=self._send_forever, name="engine-sender", daemon=True).start()

    @property
    def pid(self) -> int:
        return self._process.pid if self._process else os.getpid()

    def send(self, command: Command) -> None:
        self._outbox.put(command)

    def wait_until_loaded(self) -> ModelInfo:
        info: ModelInfo = self.receive()  # type: ignore[assignment]
        return info

    def close(self) -> None:
        self._outbox.put(None)
        if self._process:
            if self._has_stages:
                self._has_stages = False
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.wait()
            if self._process.stdin:
                self._process.stdin.close()

    def receive(self) -> Report | ModelInfo | Refusal:
        try:
            message: Report | ModelInfo | Refusal | EngineError = self._connection.recv()
        except (EOFError, OSError):
            status = f" with status {self._process.wait()}" if self._process else ""
            raise EngineError(f"The engine's step loop has ended{status}.") from None
        if isinstance(message, EngineError):
            raise message
        return message

    def _send_forever(self) -> None:
        with suppress(OSError):  # The reader reports that the loop is gone.
            while True:
                commands = [self._outbox.get()]
                commands += [self._outbox.get() for _ in range(self._outbox.qsize())]
                if None in commands:
                    self._connection.send(None)
                    return
                self._connection.send(commands)
