"""A wrapper around any backend, which writes its jobs to the journal and lets the poisonous rows do their harm."""

import itertools
import os
import signal
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from benchmarks.chaos import rows
from benchmarks.chaos.journal import JournalWriter
from engine.errors import EngineError
from engine.options import Options
from engine.prompts import Prompt
from engine.results import Delta, Result, Snapshot, Suspended
from worker.backends.base import Backend, Event

_attempt_ids = itertools.count()


class WatchedBackend:
    """A `Backend` that passes everything on to `inner`. `kill_engine` makes that fail."""

    def __init__(self, inner: Backend, journal: JournalWriter, kill_engine: Callable[[], None]) -> None:
        self._inner = inner
        self._journal = journal
        self._kill_engine = kill_engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def start(
        self,
        prompt: Prompt,
        options: Options,
        listener: Callable[[Event], None],
        resume: Snapshot | None = None,
        **keywords: Any,
    ) -> int:
        label = rows.Label.of(prompt)
        if label:
            attempt_id = next(_attempt_ids)
            fields = {"run": label.run, "prompt": prompt, "seed": options.seed, "resumed_tokens": _tokens_in(resume)}
            self._journal.write("submitted", id=attempt_id, **fields)
            listener = _Watcher(attempt_id, label, listener, self._journal, self._kill_engine)
        return self._inner.start(prompt, options, listener, resume, **keywords)


class _Watcher:
    """The listener of one attempt. A row that kills does so at its first token, which nobody else gets to see."""

    def __init__(
        self,
        attempt_id: int,
        label: rows.Label,
        listener: Callable[[Event], None],
        journal: JournalWriter,
        kill_engine: Callable[[], None],
    ) -> None:
        self._attempt_id = attempt_id
        self._label = label
        self._listener = listener
        self._journal = journal
        self._kill_engine = kill_engine
        self._has_begun = False
        self._has_killed = False

    def __call__(self, event: Event) -> None:
        has_succeeded = isinstance(event, Result) and event.status == "succeeded"
        if not self._has_begun and (isinstance(event, Delta) or has_succeeded):
            self._has_begun = True
            self._journal.write("began", id=self._attempt_id)
            self._kill_if_poisonous()
        if not isinstance(event, Delta):
            saved_tokens = _tokens_in(event.snapshot) if isinstance(event, Suspended) else None
            self._journal.write("ended", id=self._attempt_id, saved_tokens=saved_tokens)
        if isinstance(event, Result) and (padding := rows.padding(self._label.kind)):
            (choice,) = event.choices
            event = replace(event, choices=(replace(choice, text=choice.text + padding),))
        if isinstance(event, EngineError) or not self._has_killed:
            self._listener(event)

    def _kill_if_poisonous(self) -> None:
        if self._label.kind not in (rows.KILLS_ENGINE, rows.KILLS_WORKER):
            return
        self._has_killed = True
        self._journal.write("crash", run=self._label.run)
        if self._label.kind == rows.KILLS_WORKER:
            os.kill(os.getpid(), signal.SIGKILL)
        self._kill_engine()


def _tokens_in(snapshot: Snapshot | None) -> int:
    return sum(map(len, snapshot.token_ids)) if snapshot else 0
