"""A server in the place of the engine's step loop: it takes the same commands, and gives the same reports."""

import logging
from collections import deque
from contextlib import suppress

from engine.core.messages import Abort, Command, Report
from engine.errors import EngineError
from engine.text.tokenizer import Tokenizer
from worker.backends.remote.client.server_client import ServerClient
from worker.backends.remote.tokens.context import JobContext
from worker.backends.remote.tokens.dialects.base import TokenDialect
from worker.backends.remote.tokens.job import ServerJob
from worker.backends.remote.tokens.reports import Reports
from worker.backends.remote.tokens.segment import ServerSubmit

log = logging.getLogger(__name__)


class ServerStepLoop:
    """Runs the jobs on the client's event loop. It owns the client."""

    def __init__(self, client: ServerClient, dialect: TokenDialect, tokenizer: Tokenizer) -> None:
        self._client = client
        self._reports = Reports(client)
        self._context = JobContext(client, dialect, tokenizer, self._reports)
        self._jobs: dict[int, ServerJob] = {}
        self._commands: deque[Command] = deque()
        self._is_woken = False
        client.on_failure = self._reports.queue.put

    @property
    def open_calls(self) -> int:
        """About how many calls the jobs have, counting one for each command that the loop has not taken yet."""
        return self._context.open_calls + len(self._commands)

    def send(self, command: Command) -> None:
        self._commands.append(command)
        if not self._is_woken:  # Waking the loop takes a system call, and one serves a whole chunk of jobs.
            self._is_woken = True
            with suppress(RuntimeError):  # The loop is closed, and `receive` reports that.
                self._client.loop.call_soon_threadsafe(self._take_commands)

    def receive(self) -> Report:
        message = self._reports.queue.get()
        if isinstance(message, EngineError):
            raise message
        return message

    def close(self) -> None:
        self._reports.queue.put(EngineError("The connection to the server is closed."))
        self._client.close()

    def _take_commands(self) -> None:
        self._is_woken = False
        try:
            while self._commands:
                self._take(self._commands[0])
                self._commands.popleft()  # Only now, so that `open_calls` never misses it.
        except Exception as error:
            log.exception("A command for the server's jobs could not be carried out.")
            message = f"The backend failed with {type(error).__name__}. The worker's log has the traceback."
            self._reports.queue.put(EngineError(message))
        self._reports.send_soon()

    def _take(self, command: Command) -> None:
        """A server frees its own KV cache, so the end of a session means nothing here."""
        if isinstance(command, ServerSubmit):
            self._reports.stats.accepted += len(command.choices)
            job = ServerJob(self._context, command, on_end=self._jobs.pop)
            self._jobs[command.job_id] = job
            job.start()
        elif isinstance(command, Abort) and command.job_id in self._jobs:
            self._jobs[command.job_id].abort(command)
