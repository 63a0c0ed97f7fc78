"""Writes a job's constraint as the fields that servers take for it."""

from collections.abc import Callable, Iterator
from typing import Any

_ANY_OBJECT = {"type": "object"}
_KEYWORDS_WITH_NAMED_SCHEMAS = ("properties", "$defs", "definitions")
_KEYWORDS_OUTSIDE_STRICT_MODE = frozenset(
    {"allOf", "oneOf", "not", "if", "dependentRequired", "dependentSchemas", "patternProperties", "prefixItems"}
    | {"uniqueItems", "contains", "minProperties", "maxProperties", "propertyNames"}
)

STRUCTURED_OUTPUTS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "json": lambda schema: {"structured_outputs": {"json": schema}},
    "regex": lambda pattern: {"structured_outputs": {"regex": pattern}},
    "choice": lambda texts: {"structured_outputs": {"choice": texts}},
    "grammar": lambda grammar: {"structured_outputs": {"grammar": grammar}},
}
"""vLLM's spelling."""


def response_format(schema: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's spelling. It enforces a schema only in strict mode, which refuses the schemas that do not suit it."""
    if schema == _ANY_OBJECT:
        return {"response_format": {"type": "json_object"}}
    json_schema: dict[str, Any] = {"name": "answer", "schema": schema}
    if schema.get("type") == "object" and all(map(_suits_strict_mode, _schemas_within(schema))):
        json_schema["strict"] = True
    return {"response_format": {"type": "json_schema", "json_schema": json_schema}}


def _schemas_within(schema: object) -> Iterator[object]:
    """Yield a schema, and those at any depth in it, as far as strict mode has keywords for them."""
    unvisited = [schema]
    while unvisited:
        node = unvisited.pop()
        yield node
        if not isinstance(node, dict):
            continue
        for keyword in _KEYWORDS_WITH_NAMED_SCHEMAS:
            unvisited.extend(node.get(keyword, {}).values())
        unvisited.extend(node.get("anyOf", ()))
        if "items" in node:
            unvisited.append(node["items"])


def _suits_strict_mode(schema: object) -> bool:
    """Strict mode wants a type for every value, and objects that require all their properties and allow no others."""
    if not isinstance(schema, dict) or not _KEYWORDS_OUTSIDE_STRICT_MODE.isdisjoint(schema):
        return False
    if "$ref" in schema:
        return len(schema) == 1
    if "anyOf" in schema:
        return True
    kinds = schema.get("type", ())
    if "object" in kinds:
        requires_all = set(schema.get("required", ())) == set(schema.get("properties", ()))
        return requires_all and schema.get("additionalProperties") is False
    if "array" in kinds:
        return "items" in schema
    return bool(kinds)
