"""How jobs end, as it is stored and exported."""

import json
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

from engine.results import FinishReason, Result, Usage
from fleet.json_text import fields_of

Status = Literal["queued", "running", "succeeded", "failed", "timed_out", "cancelled", "expired"]
STATUSES: tuple[Status, ...] = get_args(Status)


@dataclass(frozen=True, slots=True)
class Answer:
    """A stored choice."""

    index: int
    text: str
    finish_reason: FinishReason


@dataclass(frozen=True, slots=True)
class Failure:
    code: str
    message: str


@dataclass(frozen=True, slots=True)
class Outcome:
    """How a job ended. A job that has not ended has only a status."""

    status: Status
    choices: tuple[Answer, ...] = ()
    usage: Usage = Usage()  # noqa: RUF009  It is frozen.
    revision: str | None = None
    error: Failure | None = None
    attempt: int = 0

    @classmethod
    def generated(cls, result: Result, revision: str, attempt: int) -> Self:
        reasons = {choice.finish_reason for choice in result.choices}
        status: Status = "timed_out" if "timeout" in reasons else "cancelled" if "cancelled" in reasons else "succeeded"
        choices = tuple(Answer(choice.index, choice.text, choice.finish_reason) for choice in result.choices)
        return cls(status, choices, result.usage, revision, None, attempt)

    @classmethod
    def failed(cls, error: Failure, revision: str | None = None, attempt: int = 0) -> Self:
        return cls("failed", (Answer(0, "", "error"),), Usage(), revision, error, attempt)

    def as_dict(self) -> dict[str, Any]:
        return {
            **fields_of(self),
            "choices": [fields_of(choice) for choice in self.choices],
            "usage": fields_of(self.usage),
            "error": fields_of(self.error) if self.error else None,
        }

    @classmethod
    def loads(cls, text: str) -> Self:
        data = json.loads(text)
        choices = tuple(Answer(**choice) for choice in data["choices"])
        error = Failure(**data["error"]) if data["error"] else None
        return cls(data["status"], choices, Usage(**data["usage"]), data["revision"], error, data["attempt"])


@dataclass(frozen=True, slots=True)
class Record:
    """A job as it is exported."""

    number: int
    custom_id: str
    seed: int
    input: Any
    outcome: Outcome

    def as_dict(self, model: str) -> dict[str, Any]:
        outcome = self.outcome.as_dict()
        first = self.outcome.choices[0] if self.outcome.choices else None
        return {
            "custom_id": self.custom_id,
            "status": self.outcome.status,
            "text": first.text if first else None,
            "finish_reason": first.finish_reason if first else None,
            "choices": outcome["choices"],
            "usage": outcome["usage"],
            "model": model,
            "revision": self.outcome.revision,
            "seed": self.seed,
            "error": outcome["error"],
            "input": self.input,
        }
