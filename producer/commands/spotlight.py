"""Many jobs' deltas as text that a person can follow: one choice flows at a time, and the others wait their turn."""

from collections.abc import Iterable
from dataclasses import dataclass

from fleet.command_line.terminal import visible
from fleet.streams.frames import Event

_MOST_FINISHED_WAITING = 100

Key = tuple[str, int]


@dataclass(slots=True)
class _Choice:
    unshown: str = ""
    length: int = 0
    ending: str | None = None
    was_shown: bool = False


class _Spotlight:
    def __init__(self, one_job: bool) -> None:
        self._one_job = one_job
        self._open: dict[Key, _Choice] = {}
        self._finished: dict[Key, _Choice] = {}
        self._lit: Key | None = None

    def add_delta(self, event: Event) -> None:
        choice = self._open.setdefault((event["custom_id"], event["index"]), _Choice())
        shown = choice.length - len(choice.unshown)
        if event["offset"] < shown:
            choice.unshown = f"\n(again from character {event['offset']})\n{event['text']}"
        else:
            choice.unshown = choice.unshown[: event["offset"] - shown] + event["text"]
        choice.length = event["offset"] + len(event["text"])

    def add_done(self, event: Event) -> None:
        for ended in event["choices"] or [{"index": 0}]:
            key = event["custom_id"], ended["index"]
            choice = self._finished[key] = self._open.pop(key, _Choice())
            reason = ended["finish_reason"] if event["status"] == "succeeded" else event["status"]
            choice.ending = "" if reason == "stop" or (self._one_job and reason == "length") else f" ({reason})"

    def show(self, at_the_end: bool = False) -> None:
        if self._lit in self._open and (at_the_end or len(self._finished) > _MOST_FINISHED_WAITING):
            self._print(self._lit, self._open[self._lit])
            print(" ...")
            self._lit = None
        if self._lit not in self._open:
            for key in sorted(self._finished, key=lambda key: key != self._lit):
                self._print(key, choice := self._finished.pop(key))
                print(choice.ending, flush=True)
        if self._open and not at_the_end:
            self._print(key := self._lit if self._lit in self._open else next(iter(self._open)), self._open[key])

    def _print(self, key: Key, choice: _Choice) -> None:
        if key != self._lit and not (self._one_job and key[1] == 0):
            label = f"{key[0]}{f' #{key[1]}' if key[1] else ''}{', continued' if choice.was_shown else ''}"
            print(visible(f"=== {label}"))
        print(visible(choice.unshown), end="", flush=True)
        self._lit, choice.unshown, choice.was_shown = key, "", True


def print_stream(events: Iterable[Event], one_job: bool) -> None:
    spotlight = _Spotlight(one_job)
    for event in events:
        if event["type"] == "delta":
            spotlight.add_delta(event)
        elif event["type"] == "done":
            spotlight.add_done(event)
        spotlight.show()
    spotlight.show(at_the_end=True)
