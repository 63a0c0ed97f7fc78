"""Constraints on output: their spellings, and the llguidance grammar that each means. This needs no model."""

import json
from functools import lru_cache
from typing import Any

from pydantic_core import from_json

from engine.errors import RequestError

MOST_CHARACTERS = 256 << 10
_MOST_PATTERN_CHARACTERS = 4096  # A mask's time can grow with the square of this, and every job waits for it.
_MOST_SCHEMA_DEPTH = 1000  # llguidance follows references by recursion, and would overflow its stack.

_KINDS = ("json", "regex", "choice", "grammar")
CONSTRAINT_SPELLINGS = ("structured_outputs", "response_format", "regex", "choice", *(f"guided_{k}" for k in _KINDS))

# A model that favours newlines could otherwise write them until max_tokens. A schema cannot loosen these.
_JSON_RULES: Any = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "lenient": False,
    "coerce_one_of": False,
}


def parse_constraint(spelling: str, value: Any) -> dict[str, Any] | None:
    """One of `_KINDS` with its definition, as in vLLM's `structured_outputs`; or None for free text."""
    kind = spelling.removeprefix("guided_")
    if spelling in ("response_format", "structured_outputs"):
        if not isinstance(value, dict):
            raise RequestError(f"{spelling} must be an object; got {value!r:.60}")
        found = _response_format(value) if spelling == "response_format" else _structured_outputs(value)
        if found is None:
            return None
        kind, value = found
    try:
        if kind == "json" and isinstance(value, str):
            value = from_json(value)
        _check_type(kind, value)
        _check_grammar(kind, json.dumps(value))
    except (ValueError, TypeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise RequestError(f"{spelling} is invalid: {cause}", "invalid_constraint") from None
    return {kind: value}


def grammar_of(constraint: dict[str, Any]) -> str:
    ((kind, value),) = constraint.items()
    return _grammar(kind, json.dumps(value))


def _response_format(value: dict[str, Any]) -> tuple[str, Any] | None:
    match value:
        case {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": schema}} | {"schema": schema}:
            return "json", schema
        case {"type": "json_object"}:
            return "json", {"type": "object"}
    raise RequestError(
        'response_format must be {"type": "json_object"} or {"type": "json_schema", "json_schema": {"schema": ...}};'
        f" got {value!r:.60}"
    )


def _structured_outputs(value: dict[str, Any]) -> tuple[str, Any] | None:
    # Whitespace is bounded already.
    given = {k: v for k, v in value.items() if v is not None and v is not False and k != "disable_any_whitespace"}
    if given == {"json_object": True}:
        return "json", {"type": "object"}
    if len(given) > 1 or not given.keys() <= set(_KINDS):
        raise RequestError(f"structured_outputs takes one of json_object, {', '.join(_KINDS)}; got {list(given)!r:.80}")
    return next(iter(given.items()), None)


def _check_type(kind: str, value: object) -> None:
    if kind == "json" and not isinstance(value, dict):
        raise ValueError(f"a schema is an object; got {value!r:.60}")
    if kind == "choice" and not (isinstance(value, list | tuple) and value and all(type(v) is str for v in value)):
        raise ValueError(f"it must be a list of strings; got {value!r:.60}")
    if kind in ("regex", "grammar") and not isinstance(value, str):
        raise ValueError(f"it must be text; got {value!r:.60}")


@lru_cache(maxsize=64)
def _check_grammar(kind: str, definition: str) -> None:
    from llguidance import LLMatcher

    if len(definition) > MOST_CHARACTERS:
        raise ValueError(f"it is longer than {MOST_CHARACTERS:,} characters")
    value = json.loads(definition)
    if kind in ("json", "regex"):
        _check_size({"pattern": value} if kind == "regex" else value)
    if problem := LLMatcher.validate_grammar(_grammar(kind, definition)):
        raise ValueError(problem)


def _check_size(schema: dict[str, Any]) -> None:
    references, depth, level = set(), 0, list[Any]([schema])
    while level:
        for node in level:
            match node:
                case {"pattern": str(pattern)} if len(pattern) > _MOST_PATTERN_CHARACTERS:
                    raise ValueError(f"a regular expression is longer than {_MOST_PATTERN_CHARACTERS:,} characters")
                case {"$ref": str(reference)}:
                    references.add(reference)
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        depth, level = depth + 1, [child for child in children if isinstance(child, dict | list)]
    if (1 + len(references)) * depth > _MOST_SCHEMA_DEPTH:
        raise ValueError(f"it may be too deep: {len(references)} references, each nested up to {depth} levels")


@lru_cache(maxsize=64)
def _grammar(kind: Any, definition: str) -> str:
    from llguidance import LLMatcher, grammar_from

    if kind == "json":
        return LLMatcher.grammar_from_json_schema(definition, overrides=_JSON_RULES)
    value = json.loads(definition)
    if kind == "choice":
        return LLMatcher.grammar_from_lark(f"start: {' | '.join(json.dumps(v, ensure_ascii=False) for v in value)}")
    return grammar_from(kind, value)
