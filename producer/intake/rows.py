"""What one row asks for."""

from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from engine.errors import RequestError
from engine.options import ALIASES, OPTION_NAMES, Options, parse_options
from engine.prompts import Chat, Prompt, parse_chat, parse_prompt
from fleet.jobs import Request
from fleet.json_text import to_json

_MOST_ID_BYTES = 2000  # Postgres indexes no more than about 2,700.
_BATCH_URLS = ("/v1/chat/completions", "/v1/completions")
_OWN_NAMES = ("custom_id", "messages", "prompt", "model", "stream")
_USABLE_NAMES = (*_OWN_NAMES, *Options.model_fields, *ALIASES)


@dataclass(frozen=True, slots=True)
class Recipe:
    """What the command line adds to every row."""

    defaults: Options
    chat: bool = False


def fields_of_row(row: object) -> dict[str, Any]:
    """A row's columns. Those in the body of an OpenAI Batch line count as its own."""
    if not isinstance(row, dict):
        raise RequestError('it is not a JSON object; each line must look like {"prompt": "..."}')
    if isinstance(row.get("body"), dict) and row.get("prompt") is None and row.get("messages") is None:
        if row.get("url") not in (None, *_BATCH_URLS):
            raise RequestError(f"the url {row['url']!r:.60} is not supported; use {' or '.join(_BATCH_URLS)}")
        return {**row, **row["body"]}
    return row


def custom_id_of(row: object, number: int) -> str:
    value = row.get("custom_id") if isinstance(row, dict) else None
    if value is None:
        return str(number)
    if type(value) is int or (type(value) is float and value.is_integer()):
        value = str(int(value))
    if not isinstance(value, str):
        raise RequestError(f"custom_id must be text or a whole number; got {value!r:.60}")
    if len(to_json(value).encode()) > _MOST_ID_BYTES:
        raise RequestError(f"custom_id is longer than {_MOST_ID_BYTES:,} bytes")
    return value


def request_of(fields: dict[str, Any], recipe: Recipe) -> Request:
    prompt = _prompt_of(fields, recipe.chat)
    options = parse_options({name: value for name, value in fields.items() if name in OPTION_NAMES})
    if not isinstance(fields.get("stream"), bool | None):
        raise RequestError(f"stream must be true or false; got {fields['stream']!r:.60}")
    return Request(prompt, options.over(recipe.defaults), bool(fields.get("stream")))


@lru_cache(maxsize=1024)
def likely_meant(column: str) -> str | None:
    """The name of which `column` looks like a misspelling."""
    if column in OPTION_NAMES or column in _OWN_NAMES or len(column) > 40:
        return None
    spelling = column.strip().lower().replace("-", "_")
    return next(iter(get_close_matches(spelling, _USABLE_NAMES, n=1, cutoff=0.82)), None)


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
