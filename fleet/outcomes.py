"""How jobs end, as it is stored."""

import json
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, NamedTuple, Self, get_args

from engine.results import FinishReason, Result, Usage
from fleet.json_text import to_json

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

    @staticmethod
    @cache
    def without_text(status: Status) -> str:
        return Outcome(status).dumps()

    def stopped(self, how: str) -> "Outcome":
        """What was cancelled in the engine, as the outcome of a cancelled or an expired job."""
        usage = self.usage if self.usage.completion_tokens else Usage()
        if how != "expired":
            return replace(self, usage=usage)
        choices = [replace(c, finish_reason="timeout") if c.finish_reason == "cancelled" else c for c in self.choices]
        return replace(self, status="expired", choices=tuple(choices), usage=usage)

    def dumps(self) -> str:
        return to_json(self)

    @classmethod
    def loads(cls, text: str) -> Self:
        data = json.loads(text)
        choices = tuple(Answer(**choice) for choice in data["choices"])
        error = Failure(**data["error"]) if data["error"] else None
        return cls(data["status"], choices, Usage(**data["usage"]), data["revision"], error, data["attempt"])


class Record(NamedTuple):
    """A job as it is stored. Its JSON is parsed only when asked for, which an export seldom does."""

    number: int
    custom_id_json: str
    seed: int
    input_json: str
    outcome_json: str

    @property
    def custom_id(self) -> str:
        return str(json.loads(self.custom_id_json))

    @property
    def outcome(self) -> Outcome:
        return Outcome.loads(self.outcome_json)
