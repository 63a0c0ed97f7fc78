"""Jobs, as they are stored."""

import json
from dataclasses import dataclass
from typing import Self

from engine.options import Options
from engine.prompts import Chat, Prompt
from engine.results import Snapshot
from fleet.json_text import to_json


@dataclass(frozen=True, slots=True)
class Request:
    """What a row asks for, with the run's defaults applied."""

    prompt: Prompt
    options: Options
    stream: bool = False

    def dumps(self) -> str:
        prompt = {"messages": self.prompt.messages} if isinstance(self.prompt, Chat) else {"prompt": self.prompt}
        return to_json({**prompt, "options": self.options.given(), "stream": self.stream})

    @classmethod
    def loads(cls, text: str) -> Self:
        data = json.loads(text)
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


def load_snapshot(text: str) -> Snapshot:
    data = json.loads(text)
    return Snapshot(**{**data, "token_ids": tuple(map(tuple, data["token_ids"]))})
