"""What becomes of a result, a request and a seed when a new run reuses the results of an earlier one."""

from collections.abc import Sequence
from dataclasses import replace
from hashlib import blake2b

from engine.results import Result
from fleet.protocol.jobs import Request
from fleet.protocol.results import choice_token_counts


def first_choices(result: Result, count: int) -> Result:
    """Return the result that a job with no more than `count` choices would have had."""
    if len(result.choices) <= count:
        return result
    tokens = choice_token_counts(result)[:count]
    usage = replace(result.usage, completion_tokens=sum(tokens), total_tokens=result.usage.prompt_tokens + sum(tokens))
    return replace(result, choices=result.choices[:count], usage=usage, choice_tokens=tokens)


def with_row_warnings(result: Result, earlier_row: Sequence[str], new_row: Sequence[str]) -> Result:
    """Exchange the warning codes that intake gave the earlier row for those of the new row. The engine's stay."""
    engine_warnings = [code for code in result.warnings if code not in earlier_row]
    return replace(result, warnings=tuple(dict.fromkeys([*new_row, *engine_warnings])))


def request_for_missing_choices(request_json: str, reused: Result) -> str:
    """Return a request that keeps the reused choices, as a retry keeps some, and generates those after them."""
    request = Request.loads(request_json)
    missing = tuple(range(len(reused.choices), request.options.n))
    return replace(request, choices=missing, kept_from=reused.revision).dumps()


def unused_seed(seed: int, round_number: int) -> int:
    """Derive a seed of 53 bits that no job of the earlier runs has had. All their rounds are before this one."""
    digest = blake2b(b"reuse,%d,%d" % (seed, round_number), digest_size=8).digest()
    return int.from_bytes(digest) >> 11
