"""Jobs, as they are stored."""

from dataclasses import dataclass
from typing import Any, Self

from pydantic_core import from_json

from engine.options import Options
from engine.prompts import Chat, Continuation, Prompt, Turns
from engine.results import Snapshot, Turn, Usage
from fleet.protocol.json_text import to_json

CHUNK_JOBS = 64
"""The most jobs that travel as one task."""

_KEYS: dict[type, str] = {Turns: "turns", Continuation: "continuation"}


@dataclass(frozen=True, slots=True)
class Request:
    """What a row asks for, with the run's defaults applied."""

    prompt: Prompt
    options: Options
    stream: bool = False
    choices: tuple[int, ...] | None = None
    """The choices to generate, if a retry keeps the others."""
    idle_s: float | None = None
    """For a session's step: how long the worker holds the cache for the next."""
    kept_from: str | None = None
    """The revision that gave the choices that a retry keeps."""

    @classmethod
    def loads(cls, text: str) -> Self:
        data = from_json(text)
        options, choices = Options.model_validate(data["options"]), _frozen(data.get("choices"))
        return cls(load_prompt(data), options, data["stream"], choices, data.get("idle_s"), data.get("kept_from"))

    def dumps(self) -> str:
        rest = to_json({"choices": self.choices, "idle_s": self.idle_s, "kept_from": self.kept_from})
        return f"{dump_request(self.prompt, dump_options(self.options), self.stream)[:-1]},{rest[1:]}"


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
    if isinstance(prompt, Chat):
        head = f'"messages":{to_json(prompt.messages)}'
    else:
        head = f'"{_KEYS.get(type(prompt), "prompt")}":{to_json(prompt)}'
    return f'{{{head},"options":{options},"stream":{"true" if stream else "false"}}}'


def load_prompt(request: dict[str, Any]) -> Any:
    """The `Prompt` of a parsed request."""
    if "messages" in request:
        return Chat(tuple(request["messages"]))
    if turns := request.get("turns"):
        return Turns(tuple(turns["opening"]), tuple(turns["questions"]))
    if step := request.get("continuation"):
        addition = load_prompt(step["addition"]) if isinstance(step["addition"], dict) else _frozen(step["addition"])
        return Continuation(**step | {"history": tuple(step["history"]), "addition": addition})
    return tuple(prompt) if isinstance(prompt := request["prompt"], list) else prompt


def load_snapshot(text: str) -> Snapshot:
    data = from_json(text)
    turns = tuple(Turn(**turn | {"usage": Usage(**turn["usage"])}) for turn in data.get("turns", ()))
    return Snapshot(**data | {name: _frozen(data.get(name, ())) for name in ("token_ids", "scores")} | {"turns": turns})


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
