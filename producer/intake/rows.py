"""Turns one row into a job's request: its id, its prompt and its options."""

from difflib import get_close_matches
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic_core import from_json

from engine.errors import RequestError
from engine.options import OPTION_NAMES, USABLE_NAMES, Options, check_together, parse_options
from engine.prompts import Chat, Turns, parse_chat, parse_prompt
from fleet.protocol.jobs import dump_options, dump_request
from fleet.protocol.json_text import to_json
from producer.intake.estimates import JobEstimate, estimate_job
from producer.intake.request import RowSettings
from producer.intake.templates import list_columns, render, suggest_template

RowPrompt = str | tuple[int, ...] | Chat | Turns

_MOST_ID_BYTES = 2000  # Postgres cannot index more than about 2,700.
_MOST_TURNS = 1000
_MOST_COLUMNS_SPELL_CHECKED = 200
_BATCH_URLS = ("/v1/chat/completions", "/v1/completions")
_RESERVED_COLUMNS = ("custom_id", "messages", "prompt", "turns", "model", "stream")


class Notice(NamedTuple):
    """Something that the user should know about a valid row."""

    line: int | None
    """With a line, the notice is a warning. Without one, it is a note about the whole input."""
    message: str


class RowParser:
    """Parses the rows of one page. Its methods raise RequestError for an invalid row."""

    def __init__(self, settings: RowSettings) -> None:
        self._settings = settings
        self._text_is_chat = bool(settings.chat or settings.template or settings.system)
        self._cached_options = lru_cache(maxsize=1024)(self._parse_options)  # Most rows of a file have the same.
        self._seen_columns: set[str] = set()
        self.notices: dict[str, Notice] = {}
        """The first notice on each topic."""
        self.models: dict[str, int] = {}
        """The first two models that rows name, each with its first line."""

    def custom_id_json(self, row: object) -> str | None:
        """Return the row's own id as JSON, or None if it has none."""
        if not isinstance(row, dict):
            raise RequestError('it is not a JSON object; each row must look like {"prompt": "..."}')
        column = self._settings.id_field or "custom_id"
        value = row.get(column)
        if value is None:
            if self._settings.id_field:
                raise RequestError(
                    f"it has no {column!r}, which is the --id-field; its columns are {list_columns(row)}"
                )
            return None
        if not isinstance(value, str):
            is_whole_number = type(value) is int or (type(value) is float and value.is_integer())
            if not is_whole_number:
                raise RequestError(f"{column} must be text or a whole number; got {value!r:.60}")
            value = str(int(value))
        id_json = to_json(value)
        if len(id_json.encode()) > _MOST_ID_BYTES:
            raise RequestError(f"{column} is longer than {_MOST_ID_BYTES:,} bytes")
        return id_json

    def parse(self, row: dict[str, Any], line: int) -> tuple[str, int | None, JobEstimate]:
        """Return the request as it is stored, the row's own seed if it has one, and an estimate of its work."""
        fields = self._request_fields(row)
        if not fields.keys() <= self._seen_columns:
            self._spell_check_columns(fields, line)
        model = fields.get("model")
        if model and isinstance(model, str) and len(self.models) < 2:
            self.models.setdefault(model, line)

        prompt = _read_prompt(fields, self._text_is_chat)
        if self._settings.system:
            prompt = self._add_system_message(prompt, self._settings.system, row, line)
        own_options_json = to_json({name: fields[name] for name in fields if name in OPTION_NAMES})
        options, dumped_options = self._cached_options(own_options_json, isinstance(prompt, Chat | Turns))
        stream = fields.get("stream")
        if stream is not None and not isinstance(stream, bool):
            raise RequestError(f"stream must be true or false; got {stream!r:.60}")
        if options.n > 1 and isinstance(prompt, Turns):
            raise RequestError("a row with turns has one choice; for more, repeat the row")

        if isinstance(prompt, str):
            self._notice("raw", None, "A text prompt is continued as it is. --chat sends it as a user's message.")
        if options.n > 1 and options.temperature == 0 and options.beam_width == 1:
            self._notice("greedy", line, "with a temperature of 0, all n choices are the same.")
        return dump_request(prompt, dumped_options, bool(stream)), options.seed, estimate_job(prompt, options)

    def _request_fields(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return the prompt's and the options' fields. With a template, the row's columns are only data."""
        if self._settings.template:
            return {"prompt": render("--template", self._settings.template, row)}
        is_batch_line = isinstance(row.get("body"), dict) and row.get("prompt") is None and row.get("messages") is None
        if not is_batch_line:
            return row
        if row.get("url") not in (None, *_BATCH_URLS):
            raise RequestError(f"the url {row['url']!r:.60} is not supported; use {' or '.join(_BATCH_URLS)}")
        return {**row, **row["body"]}

    def _add_system_message(self, prompt: RowPrompt, template: str, row: dict[str, Any], line: int) -> RowPrompt:
        if isinstance(prompt, Chat) and prompt.messages[0]["role"] in ("system", "developer"):
            self._notice("own system", line, "it has its own system message, which is used instead of --system.")
            return prompt
        text = render("--system", template, row)
        if text == template:
            for name in row:
                if "{" + name + "}" in text:
                    self._notice("braces", line, "--system uses no column. Did you mean {{ " + name + " }}?")
        opening = ({"role": "system", "content": text},) if text else ()
        if isinstance(prompt, Turns):
            return Turns(opening, prompt.questions)
        if isinstance(prompt, Chat):
            return Chat(opening + prompt.messages)
        raise RequestError("--system cannot be added to a prompt of token ids")

    def _parse_options(self, own_options_json: str, is_chat: bool) -> tuple[Options, Any]:
        options = parse_options(from_json(own_options_json)).over(self._settings.defaults)
        check_together(options, is_chat)
        return options, dump_options(options)

    def _spell_check_columns(self, fields: dict[str, Any], line: int) -> None:
        """Warn of a column that looks like a misspelled option, since it would only be kept as data."""
        new_columns = [name for name in fields if name not in self._seen_columns]
        room = _MOST_COLUMNS_SPELL_CHECKED - len(self._seen_columns)
        for column in new_columns[:room]:
            self._seen_columns.add(column)
            if column in OPTION_NAMES or column in _RESERVED_COLUMNS or column == self._settings.id_field:
                continue
            spelling = column[:40].strip().lower().replace("-", "_")
            for meant in get_close_matches(spelling, (*_RESERVED_COLUMNS, *USABLE_NAMES), n=1, cutoff=0.82):
                self._notice(meant, line, f"the column {column!r} is kept as data. Did you mean {meant}?")

    def _notice(self, topic: str, line: int | None, message: str) -> None:
        if topic not in self.notices:
            self.notices[topic] = Notice(line, message)


def _read_prompt(fields: dict[str, Any], text_is_chat: bool) -> RowPrompt:
    messages = fields.get("messages")
    prompt = fields.get("prompt")
    if messages is not None and prompt is not None:
        raise RequestError("it has both messages and prompt; keep one, or choose one with --template")
    if messages is not None:
        return parse_chat(messages)
    if text_is_chat and isinstance(prompt, str):
        return Chat(({"role": "user", "content": prompt},))
    if prompt is not None:
        return parse_prompt(prompt)

    turns = fields.get("turns")
    if turns is None:
        raise RequestError(
            f"it has no prompt, messages or turns; its columns are {list_columns(fields)}."
            f" Make a message of them, as with --template '{suggest_template(fields)}'"
        )
    is_list_of_texts = isinstance(turns, list) and all(isinstance(turn, str) for turn in turns)
    if not is_list_of_texts or not 0 < len(turns) <= _MOST_TURNS:
        raise RequestError(f"turns must be a list of 1 to {_MOST_TURNS:,} texts; got {turns!r:.60}")
    return Turns((), tuple(turns))
