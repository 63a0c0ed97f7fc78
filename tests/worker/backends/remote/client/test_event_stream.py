import pytest

from worker.backends.remote.client.event_stream import Event, EventParser, EventTooLargeError

STREAM = (
    "\ufeffdata: é\n\n: ping\n\nid: 3\nevent: note\ndata:one\ndata:  two\ndata\n\nretry: 5\n\ndata: a\u2028\x0bb\n\n"
)
EVENTS = [Event(b"", "é".encode()), Event(b"note", b"one\n two\n"), Event(b"", "a\u2028\x0bb".encode())]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_the_events_are_the_same_wherever_the_bytes_are_cut(line_end):
    stream = STREAM.replace("\n", line_end).encode()
    for size in range(1, len(stream) + 1):
        parser = EventParser(100)
        pieces = [stream[start : start + size] for start in range(0, len(stream), size)]
        assert [event for piece in pieces for event in parser.feed(piece)] == EVENTS
        assert parser.finish() == []


@pytest.mark.parametrize("end", [b"", b"\n", b"\r"])
def test_an_event_without_its_empty_line_comes_only_at_the_end(end):
    parser = EventParser(100)
    assert parser.feed(b"data: last" + end) == []
    assert parser.finish() == [Event(b"", b"last")]


@pytest.mark.parametrize("piece", [b"x" * 30, b"data: 0123456789\n", b"data\n"])
def test_neither_a_line_nor_an_event_grows_without_end(piece):
    parser = EventParser(100)
    with pytest.raises(EventTooLargeError):
        for _ in range(30):
            parser.feed(piece)


def test_the_limit_is_for_one_event_and_not_for_the_stream():
    assert len(EventParser(100).feed(b"data: 0123456789\n\n" * 50)) == 50
