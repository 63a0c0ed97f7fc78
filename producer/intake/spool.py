"""An order's rows, checked and set aside on disk, so that a bad or a repeated file never touches the store."""

import pickle
import tempfile
from collections.abc import Iterator
from functools import partial
from hashlib import blake2b
from itertools import groupby, islice
from operator import itemgetter

from fleet.command_line.terminal import say
from fleet.errors import InputError
from fleet.store.intake import JobRow, decode_jobs
from producer.bars import Update
from producer.intake.order import Order
from producer.intake.pages import Page, check_page, check_pages

_PROBLEMS_SHOWN = 20


class Spool:
    def __init__(self, order: Order, seed: int) -> None:
        self.seed, self._order, self.name_lines = seed, order, order.source.name_lines
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  `close` closes it.
        self._pages = 0
        self._problems: list[tuple[int, int, str]] = []
        self._noted: set[str] = set()
        self._models: dict[str, int] = {}
        self.digest = blake2b(digest_size=16)
        self.total = self.invalid = 0

    def close(self) -> None:
        self._file.close()

    def fill(self, show: Update) -> None:
        order = self._order
        for page in check_pages(
            islice(order.source.lines(), order.limit), partial(check_page, order.recipe, self.seed)
        ):
            self._note(page)
            if self.invalid > _PROBLEMS_SHOWN and not order.skip_invalid:
                break
            self._write(page)
            show(0, f"checking row {self.total:,}")
        if not self.total:
            raise InputError("The input has no rows.")
        if self.invalid and not order.skip_invalid:
            raise InputError(f"Nothing was enqueued. Mend these rows, or pass --skip-invalid:{self._list_problems()}")
        if self.invalid:
            say(f"Warning: {self.invalid:,} invalid rows will be exported as failed:{self._list_problems()}")

    def pages(self) -> Iterator[Page]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._pages))

    def jobs(self) -> Iterator[JobRow]:
        return (job for page in self.pages() for job in decode_jobs(page.jobs))

    def model(self) -> str | None:
        """The one that the rows name."""
        if len(self._models) > 1:
            places = " and ".join(f"{self.name_lines(line)} names {model!r}" for model, line in self._models.items())
            raise InputError(f"A run has one model, but {places}. Choose one with -m, or split the file.")
        return next(iter(self._models), None)

    def _list_problems(self) -> str:
        shown = []
        for cause, alike in groupby(self._problems, itemgetter(2)):
            first, *others = (self.name_lines(line) for _, line, _ in alike)
            shown += [f"{first}: {cause}", *([f"{', '.join(others)}: the same"] if others else [])]
        return "".join(f"\n  {line}" for line in shown + ["and more"] * (self.invalid > _PROBLEMS_SHOWN))

    def _note(self, page: Page) -> None:
        self.total, self.invalid = page.last, self.invalid + len(page.problems)
        self._problems += page.problems[: _PROBLEMS_SHOWN - len(self._problems)]
        for topic, (line, message) in page.notes.items():
            if topic not in self._noted:
                self._noted.add(topic)
                say(f"Warning: {self.name_lines(line)}: {message}" if line else f"Note: {message}")
        for model, line in page.models.items():
            if len(self._models) < 2:
                self._models.setdefault(model, line)

    def _write(self, page: Page) -> None:
        self.digest.update(page.inputs)
        page.inputs = b""
        try:
            pickle.dump(page, self._file)
            self._file.flush()
        except OSError as error:
            folder = tempfile.gettempdir()
            raise InputError(f"Cannot set the rows aside in {folder}: {error.strerror}. Change TMPDIR.") from error
        self._pages += 1
