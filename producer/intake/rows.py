"""What one row asks for."""

from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from pydantic_core import from_json

from engine.errors import RequestError
from engine.options import OPTION_NAMES, USABLE_NAMES, Options, check_together, parse_options
from engine.prompts import Chat, Turns, parse_chat, parse_prompt
from fleet.protocol.jobs import dump_options, dump_request
from fleet.protocol.json_text import to_json
from producer.intake.order import Recipe
from producer.intake.templates import list_columns, render, suggest_template

_MOST_ID_BYTES = 2000  # Postgres indexes no more than about 2,700.
_MOST_TURNS = 1000
_BATCH_URLS = ("/v1/chat/completions", "/v1/completions")
_PROMPT_NAMES = ("messages", "prompt", "turns")
_OWN_NAMES = ("custom_id", *_PROMPT_NAMES, "model", "stream")
_PREFIX_CHARACTERS = 256
Sketch = tuple[int, int, int]
"""A hash of a prompt's beginning, and guesses at the job's tokens and at the length of its output."""
_CHARACTERS_A_TOKEN, _USUAL_OUTPUT_TOKENS = 4, 256
_MOST_COLUMNS_CHECKED = 200


class RowReader:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._options = lru_cache(maxsize=1024)(self._parse_options)  # Most rows of a file have the same.
        self._columns: set[str] = set()
        self.notes: dict[str, tuple[int, str]] = {}
        """The first warning on each topic, with its line."""
        self.models: dict[str, int] = {}
        """The first two models that rows name, each with its first line."""

    def custom_id(self, row: object) -> str | None:
        """As JSON."""
        if not isinstance(row, dict):
            raise RequestError('it is not a JSON object; each row must look like {"prompt": "..."}')
        value = row.get(column := self._recipe.id_field or "custom_id")
        if value is None:
            if self._recipe.id_field:
                raise RequestError(f"it has no {column!r}, the --id-field; its columns are {list_columns(row)}")
            return None
        if not isinstance(value, str):
            if not (type(value) is int or (type(value) is float and value.is_integer())):
                raise RequestError(f"{column} must be text or a whole number; got {value!r:.60}")
            value = int(value)
        if len((stored := to_json(str(value))).encode()) > _MOST_ID_BYTES:
            raise RequestError(f"{column} is longer than {_MOST_ID_BYTES:,} bytes")
        return stored

    def read(self, row: dict[str, Any], line: int) -> tuple[str, int | None, Sketch]:
        """The request as it is stored, its own seed, and its sketch."""
        recipe = self._recipe
        fields = {"prompt": render("--template", recipe.template, row)} if recipe.template else _fields_of(row)
        if not fields.keys() <= self._columns:
            self._look_for_slips(fields, line)
        if isinstance(model := fields.get("model"), str) and model and len(self.models) < 2:
            self.models.setdefault(model, line)
        prompt = _prompt_of(fields, bool(recipe.chat or recipe.template or recipe.system))
        if recipe.system:
            prompt = self._with_system(prompt, recipe.system, row, line)
        written = to_json({name: fields[name] for name in fields if name in OPTION_NAMES})
        options, stored = self._options(written, isinstance(prompt, Chat | Turns))
        if (stream := fields.get("stream")) is not None and not isinstance(stream, bool):
            raise RequestError(f"stream must be true or false; got {stream!r:.60}")
        if isinstance(prompt, str):
            self.notes.setdefault(
                "raw", (0, "a text prompt is continued as it is. --chat sends it as a user's message.")
            )
        if options.n > 1 and options.temperature == 0 and options.beam_width == 1:
            self.notes.setdefault("greedy", (line, "with a temperature of 0, all n choices are the same."))
        answers, first = max(options.n, options.beam_width), prompt.chat(()) if isinstance(prompt, Turns) else prompt
        if isinstance(prompt, Turns):
            if options.n > 1:
                raise RequestError("a row with turns has one choice; for more, repeat the row")
            answers *= len(prompt.questions)
        content = "".join([message["content"] for message in first.messages]) if isinstance(first, Chat) else first
        tokens = len(content) // (_CHARACTERS_A_TOKEN if isinstance(content, str) else 1)
        tokens += answers * (options.max_tokens or _USUAL_OUTPUT_TOKENS)
        sketch = hash(content[:_PREFIX_CHARACTERS]), tokens, options.max_tokens or _USUAL_OUTPUT_TOKENS
        return dump_request(prompt, stored, bool(stream)), options.seed, sketch

    def _with_system(self, prompt: Any, template: str, row: dict[str, Any], line: int) -> Any:
        """A row's own system message overrides the run's."""
        if isinstance(prompt, Chat) and prompt.messages[0]["role"] in ("system", "developer"):
            self.notes.setdefault("own system", (line, "it has a system message, which stays in place of --system."))
            return prompt
        text = render("--system", template, row)
        if text == template and (slips := [name for name in row if f"{{{name}}}" in text]):
            self.notes.setdefault("braces", (line, f"--system uses no column. Did you mean {{{{ {slips[0]} }}}}?"))
        opening = ({"role": "system", "content": text},) if text else ()
        if isinstance(prompt, Turns):
            return Turns(opening, prompt.questions)
        if not isinstance(prompt, Chat):
            raise RequestError("--system cannot be added to a prompt of token ids")
        return Chat(opening + prompt.messages)

    def _parse_options(self, written: str, is_chat: bool) -> tuple[Options, str]:
        options = parse_options(from_json(written)).over(self._recipe.defaults)
        check_together(options, is_chat)
        return options, dump_options(options)

    def _look_for_slips(self, fields: dict[str, Any], line: int) -> None:
        unseen = [name for name in fields if name not in self._columns]
        for column in unseen[: _MOST_COLUMNS_CHECKED - len(self._columns)]:
            self._columns.add(column)
            if column not in OPTION_NAMES and column not in (*_OWN_NAMES, self._recipe.id_field):
                spelling = column[:40].strip().lower().replace("-", "_")
                for meant in get_close_matches(spelling, (*_OWN_NAMES, *USABLE_NAMES), n=1, cutoff=0.82):
                    self.notes.setdefault(meant, (line, f"{column!r} is kept as data. Did you mean {meant}?"))


def _fields_of(row: dict[str, Any]) -> dict[str, Any]:
    """A row's columns. Those in the body of an OpenAI Batch line count as its own."""
    if isinstance(row.get("body"), dict) and row.get("prompt") is None and row.get("messages") is None:
        if row.get("url") not in (None, *_BATCH_URLS):
            raise RequestError(f"the url {row['url']!r:.60} is not supported; use {' or '.join(_BATCH_URLS)}")
        return {**row, **row["body"]}
    return row


def _prompt_of(fields: dict[str, Any], chat: bool) -> str | tuple[int, ...] | Chat | Turns:
    messages, prompt = fields.get("messages"), fields.get("prompt")
    if messages is not None and prompt is not None:
        raise RequestError("it has both messages and prompt; keep one, or choose with --template")
    if messages is not None:
        return parse_chat(messages)
    if prompt is not None:
        return (
            Chat(({"role": "user", "content": prompt},)) if chat and isinstance(prompt, str) else parse_prompt(prompt)
        )
    if (turns := fields.get("turns")) is None:
        raise RequestError(
            f"it has no prompt, messages or turns; its columns are {list_columns(fields)}."
            f" Make a message of them, as with --template '{suggest_template(fields)}'"
        )
    if not (isinstance(turns, list) and 0 < len(turns) <= _MOST_TURNS and all(type(turn) is str for turn in turns)):
        raise RequestError(f"turns must be a list of 1 to {_MOST_TURNS:,} texts; got {turns!r:.60}")
    return Turns((), tuple(turns))
