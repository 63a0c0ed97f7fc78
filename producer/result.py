"""A job's result, for Python."""

import json
from dataclasses import dataclass
from typing import Any, Self

from engine.results import FinishReason, TokenLogprob, Usage
from fleet.outcomes import Answer, Failure, Record, Status


@dataclass(frozen=True, slots=True)
class Result:
    """The fields of an exported row: see docs/jobs.md."""

    custom_id: str
    status: Status
    choices: tuple[Answer, ...]
    usage: Usage
    model: str
    revision: str | None
    seed: int
    error: Failure | None
    input: Any
    messages: tuple[dict[str, Any], ...] | None
    prompt_token_ids: tuple[int, ...] | None
    prompt_logprobs: tuple[TokenLogprob | None, ...] | None
    truncated_tokens: int

    @property
    def text(self) -> str:
        return self.choices[0].text if self.choices else ""

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.choices[0].finish_reason if self.choices else None

    @property
    def token_ids(self) -> tuple[int, ...] | None:
        return self.choices[0].token_ids if self.choices else None

    @classmethod
    def of(cls, record: Record, model: str) -> Self:
        outcome = record.outcome
        return cls(
            custom_id=record.custom_id,
            status=outcome.status,
            choices=outcome.choices,
            usage=outcome.usage,
            model=model,
            revision=outcome.revision,
            seed=record.seed,
            error=outcome.error,
            input=json.loads(record.input_json),
            messages=outcome.messages,
            prompt_token_ids=outcome.prompt_token_ids,
            prompt_logprobs=outcome.prompt_logprobs,
            truncated_tokens=outcome.truncated_tokens or 0,
        )
