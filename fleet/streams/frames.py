"""Channel names and events, as they travel."""

from dataclasses import dataclass
from typing import Any

from engine.results import Delta, Result, TokenDelta
from fleet.store.runs import Progress

Event = dict[str, Any]

JOB_CHANNELS = "tokenmill:stream:*:*"


def channel(run: str, custom_id: str | None = None) -> str:
    """A run's name has no colon, so no job's channel is another run's."""
    return f"tokenmill:stream:{run}" if custom_id is None else f"tokenmill:stream:{run}:{custom_id}"


@dataclass(frozen=True, slots=True, eq=False)
class JobStream:
    """One attempt at one job."""

    run: str
    custom_id: str
    row: int
    attempt: int
    always_alone: bool = False
    """Whether the job's own channel is served even when Redis knows of no subscriber."""

    def delta(self, delta: Delta) -> Event:
        event = self._head("delta")
        event["index"], event["offset"], event["text"] = delta
        if isinstance(delta, TokenDelta):
            event["token_offset"], event["token_ids"] = delta.token_offset, delta.token_ids
        return event

    def done(self, outcome: Result) -> Event:
        choices = [
            {"index": choice.index, "finish_reason": choice.finish_reason, "length": len(choice.text)}
            for choice in outcome.choices
        ]
        return {**self._head("done"), "status": outcome.status, "usage": outcome.usage, "choices": choices}

    def _head(self, kind: str) -> Event:
        return {"type": kind, "custom_id": self.custom_id, "row": self.row, "attempt": self.attempt}


def run_done(progress: Progress) -> Event:
    return {"type": "run_done", "counts": progress.counts_with_total()}
