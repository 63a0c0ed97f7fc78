"""Jobs, as they are stored."""

from dataclasses import dataclass
from typing import Self

from pydantic_core import from_json

from engine.options import Options
from engine.prompts import Chat, Prompt
from engine.results import Snapshot
from fleet.json_text import to_json

CHUNK_JOBS = 64
"""The most jobs that travel as one task."""


@dataclass(frozen=True, slots=True)
class Request:
    """What a row asks for, with the run's defaults applied."""

    prompt: Prompt
    options: Options
    stream: bool = False

    @classmethod
    def loads(cls, text: str) -> Self:
        data = from_json(text)
        prompt = Chat(tuple(data["messages"])) if "messages" in data else data["prompt"]
        prompt = tuple(prompt) if isinstance(prompt, list) else prompt
        return cls(prompt, Options.model_validate(data["options"]), data["stream"])


@dataclass(frozen=True, slots=True)
class Job:
    number: int
    custom_id: str
    seed: int
    request: Request
    snapshot: Snapshot | None


def dump_options(options: Options) -> str:
    return to_json(options.given())


def dump_request(prompt: Prompt, options: str, stream: bool) -> str:
    """What `Request.loads` reads. The options come dumped, since most rows share theirs."""
    head = f'"messages":{to_json(prompt.messages)}' if isinstance(prompt, Chat) else f'"prompt":{to_json(prompt)}'
    return f'{{{head},"options":{options},"stream":{"true" if stream else "false"}}}'


def load_snapshot(text: str) -> Snapshot:
    data = from_json(text)
    return Snapshot(**{**data, "token_ids": tuple(map(tuple, data["token_ids"]))})
