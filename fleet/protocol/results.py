"""A job's result in the fleet: the only place where one is turned into its stored JSON, or read from it."""

import json
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, get_args

from engine.errors import RequestError
from engine.results import Alternative, Choice, Result, Status, TokenLogprob, Usage
from fleet.protocol.json_text import to_json

STATUSES: tuple[Status, ...] = get_args(Status)
ON_REQUEST = ("prompt_token_ids", "prompt_logprobs", "truncated_tokens", "messages")
"""The fields of a result that are stored and exported only if it has them."""


class JobRecord(NamedTuple):
    """A job as it is stored. Its JSON is parsed only when asked for, which an export seldom does."""

    number: int
    custom_id_json: str
    seed: int
    input_json: str
    outcome_json: str
    """The result, named after the column that holds it."""
    request_json: str | None = None
    """Read only on demand. A row that was skipped as invalid has none."""

    @property
    def custom_id(self) -> str:
        return str(json.loads(self.custom_id_json))

    @property
    def outcome(self) -> Result:
        return load_result(self.outcome_json, self.seed)


def for_storage(result: Result, attempt: int) -> Result:
    """An engine's result as the fleet keeps it: with token ids only if the job asked for them."""
    choices = result.choices
    choice_tokens = None
    if len(choices) > 1:
        choice_tokens = tuple(len(choice.token_ids or ()) for choice in choices)
    if result.prompt_token_ids is None:
        choices = tuple(Choice(c.index, c.text, c.finish_reason, None, c.logprobs, c.reasoning) for c in choices)
    return replace(result, choices=choices, attempt=attempt, choice_tokens=choice_tokens)


def failed_result(error: RequestError, revision: str | None = None, attempt: int = 0) -> Result:
    """The result of a job that failed before it had any output."""
    return Result((Choice(0, "", "error"),), error=error, status="failed", revision=revision, attempt=attempt)


def stopped_result(partial: Result, run_state: str) -> Result:
    """The result of a cancelled or an expired job, from what it had when the engine stopped it."""
    usage = partial.usage if partial.usage.completion_tokens else Usage()
    if run_state != "expired":
        return replace(partial, usage=usage)
    choices = list(partial.choices)
    for place, choice in enumerate(choices):
        if choice.finish_reason == "cancelled":
            choices[place] = replace(choice, finish_reason="timeout")
    return replace(partial, status="expired", choices=tuple(choices), usage=usage)


def merge_retry(retry: Result, earlier: Result) -> Result:
    """A retry's result, with the earlier choices that it did not redo. One that generated nothing keeps them all."""
    if not earlier.usage.completion_tokens:
        return retry
    if not retry.usage.completion_tokens:
        return replace(earlier, status=retry.status, error=retry.error, attempt=max(retry.attempt, earlier.attempt))
    if len(retry.choices) >= len(earlier.choices):
        return retry
    merged = _choices_with_token_counts(earlier) | _choices_with_token_counts(retry)
    choices = tuple(choice for choice, _ in merged.values())
    counts = tuple(count for _, count in merged.values())
    usage = replace(retry.usage, completion_tokens=sum(counts), total_tokens=retry.usage.prompt_tokens + sum(counts))
    return replace(retry, choices=choices, usage=usage, choice_tokens=counts)


def _choices_with_token_counts(result: Result) -> dict[int, tuple[Choice, int]]:
    """By index. Where the counts were not stored, the choices get equal parts of the total."""
    equal_parts = [result.usage.completion_tokens // len(result.choices)] * len(result.choices)
    counts = result.choice_tokens or equal_parts
    return {choice.index: (choice, count) for choice, count in zip(result.choices, counts, strict=True)}


def dump_result(result: Result) -> str:
    """The JSON that is stored. The seed is not in it, since the job's own row has that."""
    always = {
        "status": result.status,
        "choices": [_choice_fields(choice) for choice in result.choices],
        "usage": result.usage,
        "revision": result.revision,
        "error": result.error and {"code": result.error.code, "message": result.error.message},
        "attempt": result.attempt,
    }
    on_request = _present(
        prompt_token_ids=result.prompt_token_ids,
        prompt_logprobs=result.prompt_logprobs,
        truncated_tokens=result.truncated_tokens or None,
        messages=result.messages,
        choice_tokens=result.choice_tokens,
    )
    return to_json(always | on_request)


@cache
def dump_status(status: Status) -> str:
    """The JSON of a result that has only a status."""
    return dump_result(Result(status=status))


def load_result(text: str, seed: int = 0) -> Result:
    fields = json.loads(text)
    return Result(
        choices=tuple(map(_load_choice, fields["choices"])),
        usage=Usage(**fields["usage"]),
        seed=seed,
        prompt_token_ids=_tuple(fields.get("prompt_token_ids")),
        prompt_logprobs=_load_logprobs(fields.get("prompt_logprobs")),
        truncated_tokens=fields.get("truncated_tokens") or 0,
        error=fields["error"] and RequestError(**fields["error"]),
        messages=_tuple(fields.get("messages")),
        status=fields["status"],
        revision=fields.get("revision"),
        attempt=fields.get("attempt", 0),
        choice_tokens=_tuple(fields.get("choice_tokens")),
    )


def _choice_fields(choice: Choice) -> dict[str, object]:
    always = {"index": choice.index, "text": choice.text, "finish_reason": choice.finish_reason}
    return always | _present(token_ids=choice.token_ids, logprobs=choice.logprobs, reasoning=choice.reasoning)


def _load_choice(fields: dict[str, Any]) -> Choice:
    token_ids = _tuple(fields.get("token_ids"))
    logprobs = _load_logprobs(fields.get("logprobs"))
    return Choice(
        fields["index"], fields["text"], fields["finish_reason"], token_ids, logprobs, fields.get("reasoning")
    )


def _load_logprobs(entries: list[Any] | None) -> tuple[Any, ...] | None:
    """The entry of a prompt's first token is None."""

    def load(top_logprobs: list[Any], **own: Any) -> TokenLogprob:
        return TokenLogprob(**own, top_logprobs=tuple(Alternative(**other) for other in top_logprobs))

    if entries is None:
        return None
    return tuple(entry and load(**entry) for entry in entries)


def _present(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


def _tuple(items: list[Any] | None) -> tuple[Any, ...] | None:
    if items is None:
        return None
    return tuple(items)
