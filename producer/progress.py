"""Waiting for a run: with a progress bar, or job by job."""

import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from datetime import timedelta

from fleet.command_line.terminal import say
from fleet.errors import InputError
from fleet.protocol.results import JobRecord
from fleet.store.database import Database
from fleet.store.records import ended_in, first_failure, read_records
from fleet.store.runs import Progress, StoredRun, read_progress
from producer.bars import bar
from producer.supply import Supply

_POLL_S = 0.25
_WINDOW_S = 60
_LOG_EVERY_S = 10


class Pace:
    """Speeds over the last minute."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int, int]] = deque()

    def describe(self, now: float, progress: Progress) -> str:
        tokens = progress.completion_tokens + progress.open_tokens
        if not progress.open_tokens and self._samples and self._samples[-1][1] >= tokens:
            self._samples.clear()  # Nothing is under way, and that time says nothing of the speed.
        self._samples.append((now, tokens, progress.finished))
        while now - self._samples[0][0] > _WINDOW_S:
            self._samples.popleft()
        then, tokens_then, finished_then = self._samples[0]
        speed = f"{max(0, tokens - tokens_then) / (now - then):,.0f}" if now > then else "-"
        left = "-:--:--"
        if progress.finished > finished_then:
            jobs_s = (progress.finished - finished_then) / (now - then)
            left = str(timedelta(seconds=round((progress.run.total - progress.finished) / jobs_s)))
        return f"{speed} tokens/s, {left} left"


def wait_for(db: Database, run: StoredRun, supply: Supply) -> Progress:
    """Where stderr is no terminal, a line now and then stands in for the bar."""
    pace, next_log = Pace(), 0.0
    with bar(run.total, transient=False) as show:
        while True:
            progress = read_progress(db, run)
            over = progress.ended or progress.halted
            waiting_for = "" if over else "paused" if progress.state == "paused" else supply.check()
            now = time.monotonic()
            words = f"{progress.finished:,}/{run.total:,} jobs, {waiting_for or pace.describe(now, progress)}"
            show(progress.finished, words)
            if over:
                return progress
            if not sys.stderr.isatty() and now >= next_log:
                say(words)
                next_log = now + _LOG_EVERY_S
            time.sleep(_POLL_S)


def as_finished(db: Database, run: StoredRun, status: Callable[[], Progress], supply: Supply) -> Iterator[JobRecord]:
    given = bytearray(b"\1" + bytes(run.total))  # by number
    with db.patiently():
        while gaps := [range(*gap.span()) for gap in re.finditer(b"\0+", given)]:
            progress = status()
            if progress.ended:
                yield from (record for gap in gaps for record in read_records(db, run, gap))
                return
            if numbers := ended_in(db, run, gaps):
                for record in read_records(db, run, numbers):
                    given[record.number] = True
                    yield record
            elif progress.halted and (failure := first_failure(db, run)):
                cause = failure.outcome.error
                raise InputError(f"{run.name} paused itself, since nearly all its first jobs failed: {cause}")
            else:
                supply.check()
                time.sleep(_POLL_S / 2)
