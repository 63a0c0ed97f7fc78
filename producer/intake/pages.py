"""Checking rows a page at a time, for a long file in two processes."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import islice

from engine.errors import RequestError
from fleet.errors import InputError
from fleet.protocol.json_text import to_json
from fleet.store.intake import JobRow, encode_jobs
from producer.intake.lines import Line, parse_line
from producer.intake.order import Recipe
from producer.intake.rows import RowReader, Sketch

_PAGE_ROWS, _PAGE_CHARACTERS = 4096, 2 << 20
_PROCESSES = 2  # Storing the rows takes longer than two need to check them.


@dataclass(slots=True)
class Page:
    """Consecutive rows. They are plain tuples, because there may be millions."""

    last: int
    jobs: str = ""
    inputs: bytes = b""
    """What the run's digest covers."""
    sketches: list[tuple[int, Sketch]] = field(default_factory=list)
    """Of each valid row: its number, a hash of its prompt's beginning, and an estimate of its tokens."""
    problems: list[tuple[int, int, str]] = field(default_factory=list)
    """Of each other row: its number, its line, and the cause."""
    notes: dict[str, tuple[int, str]] = field(default_factory=dict)
    models: dict[str, int] = field(default_factory=dict)


def job_seed(seed: int, number: int) -> int:
    """53 bits, so that a reader with only floats gets it back whole."""
    return int.from_bytes(blake2b(b"%d,%d" % (seed, number), digest_size=8).digest()) >> 11


def check_page(recipe: Recipe, run_seed: int, before: int, lines: list[Line]) -> Page:
    reader = RowReader(recipe)
    page = Page(before + len(lines), notes=reader.notes, models=reader.models)
    rows: list[JobRow] = []
    for number, (place, line) in enumerate(lines, before + 1):
        custom_id, request = f'"{number}"', None
        seed, text = job_seed(run_seed, number), None
        try:
            value, text = parse_line(line), line
            custom_id = reader.custom_id(value) or custom_id
            request, own_seed, sketch = reader.read(value, place)
            seed = seed if own_seed is None else own_seed
            page.sketches.append((number, sketch))
        except RequestError as error:
            page.problems.append((number, place, str(error)))
        rows.append((number, place, custom_id, seed, text or to_json(line.encode(errors="replace")), request))
    page.jobs, page.inputs = encode_jobs(rows), "".join([f"{row[4]}\n" for row in rows]).encode()
    return page


def check_pages(lines: Iterable[Line], check: Callable[[int, list[Line]], Page]) -> Iterator[Page]:
    """In order, and with only a few pages in memory."""
    pieces = _cut(lines)
    first = list(islice(pieces, 2))
    if len(first) < 2:
        yield from (check(*piece) for piece in first)
        return
    # Forked, because starting Python would take longer than checking most files.
    with ProcessPoolExecutor(_PROCESSES, multiprocessing.get_context("fork"), _follow_parent) as pool:
        try:
            coming = deque([pool.submit(check, *piece) for piece in first])
            for piece in pieces:
                coming.append(pool.submit(check, *piece))
                if len(coming) > _PROCESSES + 1:
                    yield coming.popleft().result()
            yield from (page.result() for page in coming)
        except BrokenExecutor:
            raise InputError(
                "Nothing was enqueued. A process that checks rows died, perhaps for lack of memory."
            ) from None


def _cut(lines: Iterable[Line]) -> Iterator[tuple[int, list[Line]]]:
    """Each page's lines, with the count of those before them."""
    before, page, characters = 0, list[Line](), 0
    for line in lines:
        page.append(line)
        characters += len(line[1])
        if len(page) == _PAGE_ROWS or characters > _PAGE_CHARACTERS:
            yield before, page
            before, page, characters = before + len(page), [], 0
    if page:
        yield before, page


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end with it however it dies."""

    def wait() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=wait, daemon=True).start()
