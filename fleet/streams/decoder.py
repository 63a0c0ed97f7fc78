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
        self._given: dict[int, dict[int, tuple[int, int]]] = {}  # row -> choice -> (attempt, length)

    def is_done(self, row: int) -> bool:
        return bool(self._done[row])

    def accept_delta(self, event: Event) -> bool:
        if self.is_done(event["row"]):
            return False
        choices = self._given.setdefault(event["row"], {})
        attempt, length = choices.get(event["index"], (0, 0))
        continues = event["attempt"] == attempt and event["offset"] == length
        replaces = event["attempt"] > attempt and event["offset"] <= length
        if not (continues or replaces):
            return False
        choices[event["index"]] = event["attempt"], event["offset"] + len(event["text"])
        return True

    def accept_done(self, event: Event) -> bool:
        """False if text is missing, which `complete` then takes from the store."""
        given = self._given.get(event["row"], {})
        if self.is_done(event["row"]) or any(
            given.get(choice["index"], (event["attempt"], 0)) != (event["attempt"], choice["length"])
            for choice in event["choices"]
        ):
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
            attempt, length = given.get(choice.index, (outcome.attempt, 0))
            offset = length if attempt == outcome.attempt else 0
            if offset < len(choice.text) or offset < length:
                yield source.delta(Delta(choice.index, offset, choice.text[offset:]))
        yield source.done(outcome)

    def _finish(self, row: int) -> dict[int, tuple[int, int]]:
        self._done[row] = True
        return self._given.pop(row, {})
