"""The subscriber's side of a stream: it makes a complete stream out of events that may be late, repeated or lost."""

from collections.abc import Iterator
from typing import NamedTuple

from engine.results import Choice, Delta, TokenDelta
from fleet.protocol.results import JobRecord
from fleet.streams.frames import Event, JobStream


class _Delivered(NamedTuple):
    """What the reader has been given of one choice."""

    attempt: int = 0
    text: str = ""
    token_count: int = 0


_NOTHING = _Delivered()


class Decoder:
    """Decides which events a reader gets: only deltas that leave no gap, and exactly one `done` for each job."""

    def __init__(self, run: str, total: int) -> None:
        self._run = run
        self._done = bytearray(total + 1)  # A flag for each row. Rows are counted from 1.
        self._delivered: dict[int, dict[int, _Delivered]] = {}  # By row, and then by the choice's index.

    def is_done(self, row: int) -> bool:
        """Return whether the reader has been given this job's `done` event."""
        return bool(self._done[row])

    def accept_delta(self, event: Event) -> bool:
        """Return whether to deliver a delta. It must continue the text, or replace its end for a later attempt."""
        if self.is_done(event["row"]):
            return False
        choices = self._delivered.setdefault(event["row"], {})
        delivered = choices.get(event["index"], _NOTHING)
        attempt = event["attempt"]
        offset = event["offset"]
        continues = attempt == delivered.attempt and offset == len(delivered.text)
        replaces = attempt > delivered.attempt and offset <= len(delivered.text)
        if not (continues or replaces):
            return False
        text = delivered.text[:offset] + event["text"]
        token_count = event.get("token_offset", 0) + len(event.get("token_ids", ()))
        choices[event["index"]] = _Delivered(attempt, text, token_count)
        return True

    def accept_done(self, event: Event) -> bool:
        """Return whether to deliver a `done` event. If not, give the job's stored record to `complete`."""
        row = event["row"]
        if self.is_done(row):
            return False
        if event["attempt"] != 1:
            # The lengths prove nothing, since the delta that replaced an earlier attempt's text may have been lost.
            return False
        choices = self._delivered.get(row, {})
        if any(delivered.token_count for delivered in choices.values()):
            # The job streams token ids, and a last delta with tokens but no text may have been lost.
            return False
        for choice in event["choices"]:
            delivered = choices.get(choice["index"], _NOTHING)
            if len(delivered.text) != choice["length"]:
                return False
        self._mark_done(row)
        return True

    def complete(self, record: JobRecord) -> Iterator[Event]:
        """Yield the events that the reader still lacks of a stored result. A job that has not ended gives none."""
        result = record.outcome
        if self.is_done(record.number) or result.status in ("queued", "running"):
            return
        choices = self._mark_done(record.number)
        stream = JobStream(self._run, record.custom_id, record.number, result.attempt)
        for choice in result.choices:
            delta = _missing_delta(choice, choices.get(choice.index, _NOTHING), result.attempt)
            if delta is not None:
                yield stream.delta(delta)
        yield stream.done(result)

    def _mark_done(self, row: int) -> dict[int, _Delivered]:
        """Forget a job's choices, and return what was delivered of them."""
        self._done[row] = True
        return self._delivered.pop(row, {})


def _missing_delta(choice: Choice, delivered: _Delivered, attempt: int) -> Delta | None:
    """Return the delta that turns what was delivered into the stored choice, or None if they are the same."""
    has_all_text = delivered.text == choice.text
    is_prefix = choice.text.startswith(delivered.text)
    if choice.token_ids is None:
        if has_all_text:
            return None
        offset = len(delivered.text) if is_prefix else 0
        return Delta(choice.index, offset, choice.text[offset:])

    # Another attempt may have made the same text out of other tokens, so nothing of it is kept.
    kept = delivered if is_prefix and delivered.attempt == attempt else _NOTHING
    token_ids = choice.token_ids[kept.token_count :]
    if has_all_text and not token_ids:
        return None
    offset = len(kept.text)
    return TokenDelta.of(Delta(choice.index, offset, choice.text[offset:]), kept.token_count, token_ids)
