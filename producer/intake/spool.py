"""A file's rows, checked and set aside on disk, so that a bad or a repeated file never touches the store."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from hashlib import blake2b

from fleet.errors import InputError
from fleet.terminal import say
from producer.bars import Update
from producer.intake.lines import Line
from producer.intake.pages import Page, check_page, check_pages
from producer.intake.rows import Recipe

_PROBLEMS_SHOWN = 20


class Spool:
    def __init__(self, recipe: Recipe, seed: int, skip_invalid: bool) -> None:
        self.seed, self._recipe, self._skip_invalid = seed, recipe, skip_invalid
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  `close` closes it.
        self._pages = 0
        self._shown: list[str] = []
        self._noted: set[str] = set()
        self.digest = blake2b(digest_size=16)
        self.total = self.invalid = 0
        self.models: dict[str, int] = {}
        """The first models that rows name, each with its first line."""

    def close(self) -> None:
        self._file.close()

    def fill(self, lines: Iterable[Line], show: Update) -> None:
        for page in check_pages(lines, partial(check_page, self._recipe, self.seed)):
            self._note(page)
            if self.invalid > _PROBLEMS_SHOWN and not self._skip_invalid:
                break
            self._write(page)
            show(0, f"checking row {self.total:,}")
        shown = self._shown + ["and more"] * (self.invalid > _PROBLEMS_SHOWN)
        problems = "".join(f"\n  {problem}" for problem in shown)
        if not self.total:
            raise InputError("The file has no rows.")
        if problems and not self._skip_invalid:
            raise InputError(f"Nothing was enqueued. Mend these rows, or pass --skip-invalid:{problems}")
        if problems:
            say(f"Warning: {self.invalid:,} invalid rows will be exported as failed:{problems}")

    def pages(self) -> Iterator[Page]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._pages))

    def _note(self, page: Page) -> None:
        self.total, self.invalid = page.last, self.invalid + len(page.problems)
        self._shown += [problem for _, problem in page.problems[: _PROBLEMS_SHOWN - len(self._shown)]]
        for topic, message in page.notes.items():
            if topic not in self._noted:
                self._noted.add(topic)
                say(message)
        for model, line in page.models.items():
            if len(self.models) < 2:
                self.models.setdefault(model, line)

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
