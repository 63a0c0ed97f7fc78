"""Splits a stream of bytes into server-sent events, as the HTML standard defines them."""

from codecs import BOM_UTF8
from typing import NamedTuple


class Event(NamedTuple):
    name: bytes
    """The value of its `event` field, which is usually empty."""
    data: bytes


class EventTooLargeError(ValueError):
    """An event, or one of its lines, has more bytes than the parser keeps."""


class EventParser:
    """Parses one stream. The bytes may be cut anywhere."""

    def __init__(self, most_event_bytes: int) -> None:
        self._most_event_bytes = most_event_bytes
        self._unfinished_line = bytearray()
        self._ended_with_cr = False
        self._is_first_line = True
        self._name = b""
        self._data: list[bytes] = []
        self._data_bytes = 0

    def feed(self, received: bytes) -> list[Event]:
        """Return the events that these bytes complete."""
        events = []
        for line in self._complete_lines(received):
            if line:
                self._take_field(line)
                continue
            if self._data:
                events.append(Event(self._name, b"\n".join(self._data)))
            self._name = b""
            self._data = []
            self._data_bytes = 0
        if self._data_bytes + len(self._unfinished_line) > self._most_event_bytes:
            raise EventTooLargeError
        return events

    def finish(self) -> list[Event]:
        """Return the last event of a stream that has ended in good order, but without an empty line.

        The standard drops such an event, since it may be cut short. Here the data is JSON, which shows whether it is.
        """
        return self.feed(b"\n\n\n")

    def _complete_lines(self, received: bytes) -> list[bytes]:
        """A line ends with CR, LF or CRLF, and the two bytes of a CRLF may arrive apart."""
        if not received:
            return []
        if self._ended_with_cr:
            received = received.removeprefix(b"\n")
        self._ended_with_cr = received.endswith(b"\r")
        lines = received.splitlines()
        rest = b""
        if lines and not received.endswith((b"\n", b"\r")):
            rest = lines.pop()
        if lines and self._unfinished_line:
            lines[0] = bytes(self._unfinished_line) + lines[0]
            self._unfinished_line.clear()
        self._unfinished_line += rest
        if lines and self._is_first_line:
            self._is_first_line = False
            lines[0] = lines[0].removeprefix(BOM_UTF8)
        return lines

    def _take_field(self, line: bytes) -> None:
        """A comment begins with a colon, so it is a field without a name."""
        field, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if field == b"event":
            self._name = value
        elif field in (b"data", b"error"):
            self._data.append(value)
            self._data_bytes += len(line)
            if field == b"error":  # Older versions of llama.cpp send their errors in such a field.
                self._name = field
