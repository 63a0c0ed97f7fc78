"""Makes a whole stream out of frames that may be late, repeated or lost."""

from collections.abc import Iterator
from typing import NamedTuple

from engine.results import Choice, Delta, TokenDelta
from fleet.protocol.results import JobRecord
from fleet.streams.frames import Event, JobStream


class _Given(NamedTuple):
    """What has been passed on of one choice."""

    attempt: int = 0
    text: str = ""
    tokens: int = 0


class Decoder:
    """Passes on only deltas that leave no gap, and one `done` for each job."""

    def __init__(self, run: str, total: int) -> None:
        self._run = run
        self._done = bytearray(total + 1)
        self._given: dict[int, dict[int, _Given]] = {}  # by row and choice

    def is_done(self, row: int) -> bool:
        return bool(self._done[row])

    def accept_delta(self, event: Event) -> bool:
        if self.is_done(event["row"]):
            return False
        choices = self._given.setdefault(event["row"], {})
        attempt, text, _ = choices.get(event["index"], _Given())
        continues = event["attempt"] == attempt and event["offset"] == len(text)
        replaces = event["attempt"] > attempt and event["offset"] <= len(text)
        if not (continues or replaces):
            return False
        tokens = event.get("token_offset", 0) + len(event.get("token_ids", ()))
        choices[event["index"]] = _Given(event["attempt"], text[: event["offset"]] + event["text"], tokens)
        return True

    def accept_done(self, event: Event) -> bool:
        """False if `complete` must check the text against the store.

        That is so after any change of attempt, since the delta that replaced the beginning may have been lost;
        and for a job that streams tokens, since its last delta may have had no text.
        """
        given = self._given.get(event["row"], {})
        if self.is_done(event["row"]) or event["attempt"] != 1 or any(choice.tokens for choice in given.values()):
            return False
        if any(len(given.get(choice["index"], _Given()).text) != choice["length"] for choice in event["choices"]):
            return False
        self._finish(event["row"])
        return True

    def complete(self, record: JobRecord) -> Iterator[Event]:
        """The events that a stored result adds to those given out."""
        outcome = record.outcome
        if self.is_done(record.number) or outcome.status in ("queued", "running"):
            return
        given = self._finish(record.number)
        source = JobStream(self._run, record.custom_id, record.number, outcome.attempt)
        for choice in outcome.choices:
            if delta := _rest(choice, given.get(choice.index, _Given()), outcome.attempt):
                yield source.delta(delta)
        yield source.done(outcome)

    def _finish(self, row: int) -> dict[int, _Given]:
        self._done[row] = True
        return self._given.pop(row, {})


def _rest(choice: Choice, given: _Given, attempt: int) -> Delta | None:
    offset = len(given.text) if choice.text.startswith(given.text) else 0
    if choice.token_ids is None:
        return None if given.text == choice.text else Delta(choice.index, offset, choice.text[offset:])
    # Another attempt may have made the same text of other tokens.
    offset, first = (offset, given.tokens) if given.attempt == attempt and offset == len(given.text) else (0, 0)
    delta = TokenDelta.of(Delta(choice.index, offset, choice.text[offset:]), first, choice.token_ids[first:])
    return delta if delta.token_ids or given.text != choice.text else None
