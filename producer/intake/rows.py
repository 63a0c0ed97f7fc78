"""What one row asks for."""

from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from pydantic_core import from_json

from engine.errors import RequestError
from engine.options import OPTION_NAMES, USABLE_NAMES, Options, check_together, parse_options
from engine.prompts import Chat, Prompt, parse_chat, parse_prompt
from fleet.jobs import dump_options, dump_request
from fleet.json_text import to_json

_MOST_ID_BYTES = 2000  # Postgres indexes no more than about 2,700.
_BATCH_URLS = ("/v1/chat/completions", "/v1/completions")
_OWN_NAMES = ("custom_id", "messages", "prompt", "model", "stream")
_USABLE_NAMES = (*_OWN_NAMES, *USABLE_NAMES)
_PREFIX_CHARACTERS = 256
_CHARACTERS_A_TOKEN, _USUAL_OUTPUT_TOKENS = 4, 256
_MOST_COLUMNS_CHECKED = 200


@dataclass(frozen=True, slots=True)
class Recipe:
    """What the command line adds to every row."""

    defaults: Options
    chat: bool = False


def custom_id_of(row: object) -> str | None:
    """As JSON."""
    value = row.get("custom_id") if isinstance(row, dict) else None
    if value is None:
        return None
    if not isinstance(value, str):
        if not (type(value) is int or (type(value) is float and value.is_integer())):
            raise RequestError(f"custom_id must be text or a whole number; got {value!r:.60}")
        value = int(value)
    if len((stored := to_json(str(value))).encode()) > _MOST_ID_BYTES:
        raise RequestError(f"custom_id is longer than {_MOST_ID_BYTES:,} bytes")
    return stored


class RowReader:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._options = lru_cache(maxsize=1024)(self._parse_options)  # Most rows of a file have the same.
        self._columns: set[str] = set()
        self.notes: dict[str, str] = {}
        """The first warning on each topic."""
        self.models: dict[str, int] = {}
        """The first two models that rows name, each with its first line."""

    def read(self, row: object, line: int) -> tuple[str, int | None, int, int]:
        """The request as it is stored, its own seed, a hash of its prompt's beginning, and a guess at its tokens."""
        fields = _fields_of(row)
        if not fields.keys() <= self._columns:
            self._look_for_slips(fields, line)
        if isinstance(model := fields.get("model"), str) and model and len(self.models) < 2:
            self.models.setdefault(model, line)
        prompt = _prompt_of(fields, self._recipe.chat)
        written = to_json({name: fields[name] for name in fields if name in OPTION_NAMES})
        options, stored = self._options(written, isinstance(prompt, Chat))
        if (stream := fields.get("stream")) is not None and not isinstance(stream, bool):
            raise RequestError(f"stream must be true or false; got {stream!r:.60}")
        if isinstance(prompt, str):
            self.notes.setdefault(
                "raw", "Note: a text prompt is continued as it is. --chat sends it as a user's message."
            )
        if options.n > 1 and options.temperature == 0 and options.num_beams == 1:
            self.notes.setdefault(
                "greedy", f"Warning: line {line}: with a temperature of 0, all n choices are the same."
            )
        content = "".join([m["content"] for m in prompt.messages]) if isinstance(prompt, Chat) else prompt
        tokens = len(content) // (_CHARACTERS_A_TOKEN if isinstance(content, str) else 1)
        tokens += max(options.n, options.num_beams) * (options.max_tokens or _USUAL_OUTPUT_TOKENS)
        return dump_request(prompt, stored, bool(stream)), options.seed, hash(content[:_PREFIX_CHARACTERS]), tokens

    def _parse_options(self, written: str, is_chat: bool) -> tuple[Options, str]:
        options = parse_options(from_json(written)).over(self._recipe.defaults)
        check_together(options, is_chat)
        return options, dump_options(options)

    def _look_for_slips(self, fields: dict[str, Any], line: int) -> None:
        unseen = [name for name in fields if name not in self._columns]
        for column in unseen[: _MOST_COLUMNS_CHECKED - len(self._columns)]:
            self._columns.add(column)
            if column not in OPTION_NAMES and column not in _OWN_NAMES:
                spelling = column[:40].strip().lower().replace("-", "_")
                for meant in get_close_matches(spelling, _USABLE_NAMES, n=1, cutoff=0.82):
                    self.notes.setdefault(
                        meant, f"Warning: line {line}: {column!r} is kept as data. Did you mean {meant}?"
                    )


def _fields_of(row: object) -> dict[str, Any]:
    """A row's columns. Those in the body of an OpenAI Batch line count as its own."""
    if not isinstance(row, dict):
        raise RequestError('it is not a JSON object; each line must look like {"prompt": "..."}')
    if isinstance(row.get("body"), dict) and row.get("prompt") is None and row.get("messages") is None:
        if row.get("url") not in (None, *_BATCH_URLS):
            raise RequestError(f"the url {row['url']!r:.60} is not supported; use {' or '.join(_BATCH_URLS)}")
        return {**row, **row["body"]}
    return row


def _prompt_of(fields: dict[str, Any], chat: bool) -> Prompt:
    messages, prompt = fields.get("messages"), fields.get("prompt")
    if messages is not None and prompt is not None:
        raise RequestError("it has both messages and prompt; keep one")
    if messages is not None:
        return parse_chat(messages)
    if prompt is None and "turns" in fields:
        raise RequestError("turns is not supported; give messages or a prompt")
    if prompt is None:
        columns = ", ".join(f"{name!r:.40}" for name in list(fields)[:12]) or "none"
        raise RequestError(f"it has neither a prompt nor messages; its columns are {columns}")
    return Chat(({"role": "user", "content": prompt},)) if chat and isinstance(prompt, str) else parse_prompt(prompt)
