"""`Result` as `Client` returns it: the engine's `Result`, with the job's id, its model and its row."""

import json
from dataclasses import dataclass, fields
from typing import Any, Self

from engine import results
from engine.errors import RequestError
from fleet.protocol.results import JobRecord


@dataclass(frozen=True, init=False)
class Result(results.Result):
    """One job's result. Its attributes are the fields of an exported row."""

    custom_id: str = ""
    model: str = ""
    input: Any = None

    def __init__(
        self,
        custom_id: str,
        status: results.Status,
        choices: tuple[results.Choice, ...],
        usage: results.Usage,
        model: str,
        revision: str | None,
        seed: int,
        error: RequestError | None,
        input: Any,
        messages: tuple[dict[str, Any], ...] | None,
        prompt_token_ids: tuple[int, ...] | None,
        prompt_logprobs: tuple[results.TokenLogprob | None, ...] | None,
        truncated_tokens: int,
        *,
        attempt: int = 0,
        choice_tokens: tuple[int, ...] | None = None,
        warnings: tuple[str, ...] = (),
        rendered_prompt: str | None = None,
        seen_prompt: str | tuple[dict[str, Any], ...] | None = None,
    ) -> None:
        """Programs rely on this order of arguments, which is not that of the inherited fields."""
        arguments = locals()
        for field in fields(self):
            object.__setattr__(self, field.name, arguments[field.name])

    @classmethod
    def of(cls, record: JobRecord, model: str) -> Self:
        stored = record.outcome
        inherited = {field.name: getattr(stored, field.name) for field in fields(stored)}
        return cls(custom_id=record.custom_id, model=model, input=json.loads(record.input_json), **inherited)
