"""A file's rows, checked and set aside on disk, so that a bad or a repeated file never touches the store."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from hashlib import blake2b

from engine.errors import RequestError
from fleet.errors import InputError
from fleet.json_text import to_json
from fleet.store.intake import JobRow, encode_jobs
from fleet.terminal import say
from producer.bars import Update
from producer.intake.lines import Line
from producer.intake.rows import RowReader, custom_id_of

_PAGE_ROWS, _PAGE_CHARACTERS = 8192, 8 << 20
_PROBLEMS_SHOWN = 20


@dataclass(slots=True)
class Page:
    """Consecutive rows. They are plain tuples, because there may be millions."""

    jobs: str = ""
    last: int = 0
    sketches: list[tuple[int, int, int]] = field(default_factory=list)
    """Of each valid row: its number, a hash of its prompt's beginning, and an estimate of its tokens."""
    problems: list[tuple[int, str]] = field(default_factory=list)


class Spool:
    def __init__(self, reader: RowReader, seed: int, skip_invalid: bool) -> None:
        self.reader, self.seed, self._skip_invalid = reader, seed, skip_invalid
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  `close` closes it.
        self._pages = 0
        self._shown: list[str] = []
        self.digest = blake2b(digest_size=16)
        self.total = self.invalid = 0

    def close(self) -> None:
        self._file.close()

    def fill(self, lines: Iterable[Line], show: Update) -> None:
        page, rows, characters = Page(), list[JobRow](), 0
        for line in lines:
            self.total += 1
            rows.append(self._check(line, page))
            characters += len(line[1])
            if self.invalid > _PROBLEMS_SHOWN and not self._skip_invalid:
                break
            if len(rows) == _PAGE_ROWS or characters > _PAGE_CHARACTERS:
                self._write(page, rows)
                page, rows, characters = Page(), [], 0
                show(0, f"checking row {self.total:,}")
        self._write(page, rows)
        problems = "".join(f"\n  {problem}" for problem in self._shown) + "\n  and more" * (
            self.invalid > _PROBLEMS_SHOWN
        )
        if not self.total:
            raise InputError("The file has no rows.")
        if problems and not self._skip_invalid:
            raise InputError(f"Nothing was enqueued. Mend these rows, or pass --skip-invalid:{problems}")
        if problems:
            say(f"Warning: {self.invalid:,} invalid rows will be exported as failed:{problems}")

    def pages(self) -> Iterator[Page]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._pages))

    def _check(self, line: Line, page: Page) -> JobRow:
        (place, text, value, problem), number = line, self.total
        custom_id = f'"{number}"'
        # 53 bits, so that a reader with only floats gets it back whole.
        seed = int.from_bytes(blake2b(b"%d,%d" % (self.seed, number), digest_size=8).digest()) >> 11
        if problem:
            text = to_json(text)
        else:
            try:
                custom_id = custom_id_of(value) or custom_id
                request, own_seed, prefix, tokens = self.reader.read(value, place)
                page.sketches.append((number, prefix, tokens))
                return number, place, custom_id, seed if own_seed is None else own_seed, text, request
            except RequestError as error:
                problem = str(error)
        self.invalid += 1
        page.problems.append((number, f"line {place}: {problem}"))
        self._shown += [page.problems[-1][1]] * (self.invalid <= _PROBLEMS_SHOWN)
        return number, place, custom_id, seed, text, None

    def _write(self, page: Page, rows: list[JobRow]) -> None:
        self.digest.update("".join([f"{row[4]}\n" for row in rows]).encode())
        page.jobs, page.last = encode_jobs(rows), self.total
        try:
            pickle.dump(page, self._file)
            self._file.flush()
        except OSError as error:
            folder = tempfile.gettempdir()
            raise InputError(f"Cannot set the rows aside in {folder}: {error.strerror}. Change TMPDIR.") from error
        self._pages += 1
