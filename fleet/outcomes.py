"""How jobs end, as it is stored."""

import json
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, NamedTuple, Self, get_args

from engine.results import Alternative, FinishReason, Result, TokenLogprob, Usage
from fleet.json_text import to_json

Status = Literal["queued", "running", "succeeded", "failed", "timed_out", "cancelled", "expired"]
STATUSES: tuple[Status, ...] = get_args(Status)
ON_REQUEST = ("prompt_token_ids", "prompt_logprobs", "truncated_tokens", "messages")
"""Fields of an outcome that are stored only if it has them."""


@dataclass(frozen=True, slots=True)
class Answer:
    """A stored choice. The last fields are there on request."""

    index: int
    text: str
    finish_reason: FinishReason
    token_ids: tuple[int, ...] | None = None
    logprobs: tuple[TokenLogprob, ...] | None = None
    reasoning: str | None = None

    def fields(self) -> dict[str, Any]:
        always = {"index": self.index, "text": self.text, "finish_reason": self.finish_reason}
        return always | _present(token_ids=self.token_ids, logprobs=self.logprobs, reasoning=self.reasoning)

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        read: Any = {"token_ids": _tuple(fields.get("token_ids")), "logprobs": _logprobs(fields.get("logprobs"))}
        return cls(**fields | read)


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
    prompt_token_ids: tuple[int, ...] | None = None
    prompt_logprobs: tuple[TokenLogprob | None, ...] | None = None
    truncated_tokens: int | None = None
    messages: tuple[dict[str, Any], ...] | None = None
    choice_tokens: tuple[int, ...] | None = None
    """If there are several choices, the tokens of each."""

    @classmethod
    def generated(cls, result: Result, revision: str, attempt: int) -> Self:
        reasons = {choice.finish_reason for choice in result.choices}
        status: Status = "timed_out" if "timeout" in reasons else "cancelled" if "cancelled" in reasons else "succeeded"
        error = Failure(result.error.code, str(result.error)) if result.error else None
        with_ids = result.prompt_token_ids is not None
        choices = tuple(
            Answer(c.index, c.text, c.finish_reason, c.token_ids if with_ids else None, c.logprobs, c.reasoning)
            for c in result.choices
        )
        return cls(
            status="failed" if error else status,
            choices=choices,
            usage=result.usage,
            revision=revision,
            error=error,
            attempt=attempt,
            prompt_token_ids=result.prompt_token_ids,
            prompt_logprobs=result.prompt_logprobs,
            truncated_tokens=result.truncated_tokens or None,
            messages=result.messages,
            choice_tokens=tuple(len(choice.token_ids) for choice in result.choices) if len(choices) > 1 else None,
        )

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

    def after(self, earlier: "Outcome") -> "Outcome":
        """A retry's outcome with the choices that it keeps. One that generated nothing keeps them all."""
        if not self.usage.completion_tokens and earlier.usage.completion_tokens:
            return replace(earlier, status=self.status, error=self.error, attempt=max(self.attempt, earlier.attempt))
        if not earlier.usage.completion_tokens or len(self.choices) >= len(earlier.choices):
            return self
        choices, counts = zip(*(earlier._by_index() | self._by_index()).values(), strict=True)
        usage = replace(self.usage, completion_tokens=sum(counts), total_tokens=self.usage.prompt_tokens + sum(counts))
        return replace(self, choices=choices, usage=usage, choice_tokens=counts)

    def _by_index(self) -> dict[int, tuple[Answer, int]]:
        """Where the tokens of each choice were not stored, they get equal parts."""
        counts = self.choice_tokens or [self.usage.completion_tokens // len(self.choices)] * len(self.choices)
        return {choice.index: (choice, count) for choice, count in zip(self.choices, counts, strict=True)}

    def dumps(self) -> str:
        choices = [choice.fields() for choice in self.choices]
        fields: dict[str, object] = {"status": self.status, "choices": choices, "usage": self.usage}
        fields |= {"revision": self.revision, "error": self.error, "attempt": self.attempt}
        return to_json(fields | _present(**{name: getattr(self, name) for name in (*ON_REQUEST, "choice_tokens")}))

    @classmethod
    def loads(cls, text: str) -> Self:
        data = json.loads(text)
        data["choices"], data["usage"] = tuple(map(Answer.of, data["choices"])), Usage(**data["usage"])
        data["error"] = Failure(**data["error"]) if data["error"] else None
        data |= {name: _tuple(data.get(name)) for name in ("prompt_token_ids", "messages", "choice_tokens")}
        data["prompt_logprobs"] = _logprobs(data.get("prompt_logprobs"))
        return cls(**data)


def _present(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


def _tuple(items: list[Any] | None) -> tuple[Any, ...] | None:
    return None if items is None else tuple(items)


def _logprobs(entries: list[Any] | None) -> tuple[Any, ...] | None:
    def read(top_logprobs: list[Any], **own: Any) -> TokenLogprob:
        return TokenLogprob(**own, top_logprobs=tuple(Alternative(**other) for other in top_logprobs))

    return None if entries is None else tuple(entry and read(**entry) for entry in entries)


class Record(NamedTuple):
    """A job as it is stored. Its JSON is parsed only when asked for, which an export seldom does."""

    number: int
    custom_id_json: str
    seed: int
    input_json: str
    outcome_json: str
    request_json: str | None = None
    """Read only on demand. A row that was skipped as invalid has none."""

    @property
    def custom_id(self) -> str:
        return str(json.loads(self.custom_id_json))

    @property
    def outcome(self) -> Outcome:
        return Outcome.loads(self.outcome_json)
