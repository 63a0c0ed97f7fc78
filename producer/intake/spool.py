"""A file's rows, checked and set aside on disk, so that a bad or a repeated file never touches the store."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

from engine.errors import RequestError
from engine.prompts import Chat
from fleet.errors import InputError
from fleet.jobs import Request
from fleet.json_text import to_json
from fleet.terminal import say
from producer.intake.lines import Line
from producer.intake.rows import Recipe, custom_id_of, fields_of_row, likely_meant, request_of

_PAGE_ROWS, _PAGE_CHARACTERS = 4096, 16 << 20
_PROBLEMS_SHOWN = 20
_PREFIX_CHARACTERS = 256
_CHARACTERS_A_TOKEN, _USUAL_OUTPUT_TOKENS = 4, 256


@dataclass(slots=True)
class Row:
    number: int
    line: int
    custom_id: str
    input: str
    request: str | None = None
    problem: str | None = None
    seed: int | None = None
    prefix: int = 0
    """Equal for rows whose prompts begin alike."""
    tokens: int = 0
    """An estimate of the work."""


class Spool:
    def __init__(self, recipe: Recipe, skip_invalid: bool) -> None:
        self._recipe, self._skip_invalid = recipe, skip_invalid
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  `close` closes it.
        self._pages = 0
        self._noted: set[str] = set()
        self.digest = blake2b(digest_size=16)
        self.total = self.invalid = 0
        self.models: dict[str, int] = {}
        """The first two models that rows name, each with its first line."""

    def close(self) -> None:
        self._file.close()

    def fill(self, lines: Iterable[Line]) -> None:
        page: list[Row] = []
        characters = 0
        problems: list[str] = []
        for line in lines:
            self.total += 1
            row = self._check(line)
            if row.problem:
                self.invalid += 1
                if len(problems) < _PROBLEMS_SHOWN:
                    problems.append(f"\n  line {row.line}: {row.problem}")
                elif not self._skip_invalid:
                    problems.append("\n  and more")
                    break
            self.digest.update(f"{row.input}\n".encode())
            page.append(row)
            characters += len(row.input)
            if len(page) == _PAGE_ROWS or characters > _PAGE_CHARACTERS:
                self._write(page)
                page, characters = [], 0
        self._write(page)
        if not self.total:
            raise InputError("The file has no rows.")
        if problems and not self._skip_invalid:
            raise InputError(f"Nothing was enqueued. Mend these rows, or pass --skip-invalid:{''.join(problems)}")
        if problems:
            say(f"Warning: {self.invalid} invalid rows will be exported as failed:{''.join(problems)}")

    def pages(self) -> Iterator[list[Row]]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._pages))

    def _write(self, page: list[Row]) -> None:
        try:
            pickle.dump(page, self._file)
            self._file.flush()
        except OSError as error:
            folder = tempfile.gettempdir()
            raise InputError(f"Cannot set the rows aside in {folder}: {error.strerror}. Change TMPDIR.") from error
        self._pages += 1

    def _check(self, line: Line) -> Row:
        try:
            row = Row(self.total, line.number, str(self.total), to_json(line.value), problem=line.problem)
        except ValueError:
            problem = "it has a number that is too large for a float"
            return Row(self.total, line.number, str(self.total), to_json(repr(line.value)), problem=problem)
        if row.problem:
            return row
        try:
            row.custom_id = custom_id_of(line.value, row.number)
            fields = fields_of_row(line.value)
            self._look_at_columns(fields, line.number)
            request = request_of(fields, self._recipe)
        except RequestError as error:
            row.problem = str(error)
            return row
        self._look_at_request(request, line.number)
        prompt, options = request.prompt, request.options
        content = "".join(m["content"] for m in prompt.messages) if isinstance(prompt, Chat) else prompt
        row.request, row.seed, row.prefix = request.dumps(), options.seed, hash(content[:_PREFIX_CHARACTERS])
        row.tokens = len(content) // (_CHARACTERS_A_TOKEN if isinstance(content, str) else 1)
        row.tokens += options.n * (options.max_tokens or _USUAL_OUTPUT_TOKENS)
        return row

    def _look_at_columns(self, fields: dict[str, Any], line: int) -> None:
        for column in fields:
            if meant := likely_meant(column):
                self._note(meant, f"Warning: line {line}: {column!r} is kept as data. Did you mean {meant}?")
        if isinstance(model := fields.get("model"), str) and model and len(self.models) < 2:
            self.models.setdefault(model, line)

    def _look_at_request(self, request: Request, line: int) -> None:
        if isinstance(request.prompt, str):
            self._note("raw", "Note: a text prompt is continued as it is. --chat sends it as a user's message.")
        if request.options.n > 1 and request.options.temperature == 0:
            self._note("greedy", f"Warning: line {line}: with a temperature of 0, all n choices are the same.")

    def _note(self, topic: str, message: str) -> None:
        if topic not in self._noted:
            self._noted.add(topic)
            say(message)
