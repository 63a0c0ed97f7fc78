"""Gathers what the server's jobs yield into the reports that the front end reads."""

import asyncio
from dataclasses import replace
from queue import SimpleQueue

from engine.core.messages import NUMBERS_PER_TOKEN, Ended, Note, Report, SchedulerStats
from engine.errors import EngineError
from worker.backends.remote.client.server_client import ServerClient

_GATHERING_S = 0.01
"""How long news waits for more. Waking the front end's thread for each token would cost more than the token."""
_QUIET_INTERVAL_S = 0.1
"""How often there is a report while jobs only wait, so that the worker sees the client's steps."""


class Reports:
    """Only `queue` may be used outside the client's event loop."""

    def __init__(self, client: ServerClient) -> None:
        self.queue: SimpleQueue[Report | EngineError] = SimpleQueue()
        self.stats = SchedulerStats()
        """A sequence is `running` while a request for it is in flight, even if that is in the server's queue."""
        self.flat_tokens: list[int] = []
        self.notes: list[Note] = []
        self.ended: list[Ended] = []
        self._client = client
        self._timer: asyncio.TimerHandle | None = None
        self._is_due_soon = False

    def send_soon(self) -> None:
        """Call this after any change."""
        if not self._is_due_soon:
            self._is_due_soon = True
            self._send_after(_GATHERING_S)

    def add_note_after_tokens(self, note: Note) -> None:
        """Add a note that must take effect after the tokens so far, and before any later ones."""
        self._send()
        self.notes.append(note)
        self.send_soon()

    def _send(self) -> None:
        stats = self.stats
        stats.steps = self._client.steps
        stats.output_tokens += len(self.flat_tokens) // NUMBERS_PER_TOKEN
        self.queue.put(Report(tuple(self.flat_tokens), tuple(self.ended), replace(stats), tuple(self.notes)))
        self.flat_tokens.clear()
        self.notes.clear()
        self.ended.clear()
        self._is_due_soon = False
        if stats.running or stats.waiting:
            self._send_after(_QUIET_INTERVAL_S)

    def _send_after(self, delay_s: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._client.loop.call_later(delay_s, self._send)
