"""Makes a whole stream out of frames that may be late, repeated or lost."""

from collections.abc import Iterator

from engine.results import Delta
from fleet.outcomes import Record
from fleet.streams.frames import Event, Source


class Decoder:
    """Passes on only deltas that leave no gap, and one `done` for each job."""

    def __init__(self, run: str, total: int) -> None:
        self._run = run
        self._done = bytearray(total + 1)
        self._given: dict[int, dict[int, tuple[int, str]]] = {}  # row -> choice -> (attempt, text)

    def is_done(self, row: int) -> bool:
        return bool(self._done[row])

    def accept_delta(self, event: Event) -> bool:
        if self.is_done(event["row"]):
            return False
        choices = self._given.setdefault(event["row"], {})
        attempt, text = choices.get(event["index"], (0, ""))
        continues = event["attempt"] == attempt and event["offset"] == len(text)
        replaces = event["attempt"] > attempt and event["offset"] <= len(text)
        if not (continues or replaces):
            return False
        choices[event["index"]] = event["attempt"], text[: event["offset"]] + event["text"]
        return True

    def accept_done(self, event: Event) -> bool:
        """False if `complete` must check the text against the store.

        That is so after any change of attempt, since the delta that replaced the beginning may have been lost.
        """
        given = self._given.get(event["row"], {})
        if self.is_done(event["row"]) or event["attempt"] != 1:
            return False
        if any(len(given.get(choice["index"], (0, ""))[1]) != choice["length"] for choice in event["choices"]):
            return False
        self._finish(event["row"])
        return True

    def complete(self, record: Record) -> Iterator[Event]:
        """The events that a stored result adds to those given out."""
        outcome = record.outcome
        if self.is_done(record.number) or outcome.status in ("queued", "running"):
            return
        given = self._finish(record.number)
        source = Source(self._run, record.custom_id, record.number, outcome.attempt)
        for choice in outcome.choices:
            _, text = given.get(choice.index, (0, ""))
            if text != choice.text:
                offset = len(text) if choice.text.startswith(text) else 0
                yield source.delta(Delta(choice.index, offset, choice.text[offset:]))
        yield source.done(outcome)

    def _finish(self, row: int) -> dict[int, tuple[int, str]]:
        self._done[row] = True
        return self._given.pop(row, {})
