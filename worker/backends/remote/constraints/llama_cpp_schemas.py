"""Finds what llama.cpp would silently leave out when it turns a JSON schema into a grammar.

It reads each schema as exactly one kind of node, and skips the keywords of all other kinds. vLLM and SGLang refuse what
they cannot enforce, or choose another grammar engine for it.
"""

from collections.abc import Iterator
from typing import Any

_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_LENGTHS = {"minLength", "maxLength"}
_KEYWORDS_BY_TYPE = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "string": {"pattern", "format", *_LENGTHS},
    "integer": _BOUNDS,
}
_EXCLUSIVE_KEYWORDS = ("$ref", "oneOf", "anyOf", "const", "enum")
"""The first of these that a schema has is all that is read of it."""
_NEVER_ENFORCED = {
    "additionalItems",
    "allOf",
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "if",
    "maxProperties",
    "minProperties",
    "multipleOf",
    "not",
    "patternProperties",
    "prefixItems",
    "propertyNames",
    "unevaluatedItems",
    "unevaluatedProperties",
    "uniqueItems",
}
_ASSERTIONS = _NEVER_ENFORCED.union(_EXCLUSIVE_KEYWORDS, *_KEYWORDS_BY_TYPE.values())
"""The keywords that limit a value, apart from `type`. All others are annotations."""
_FORMATS = ("date", "time", "date-time", "uuid")


def unenforced_keyword(schema: dict[str, Any]) -> str | None:
    """A keyword of the schema that llama.cpp would accept and not enforce, or None if there is none."""
    pending = [schema]
    while pending:
        node = pending.pop()
        skipped = (node.keys() & _ASSERTIONS) - _enforced_keywords(node)
        if skipped:
            return min(skipped)
        pending += [child for child in _subschemas(node) if isinstance(child, dict)]
    return None


def _enforced_keywords(node: dict[str, Any]) -> set[str]:
    for keyword in _EXCLUSIVE_KEYWORDS:
        if keyword in node:
            return {keyword}
    types = node.get("type", "object" if "properties" in node else [])
    if isinstance(types, str):
        types = [types]
    enforced: set[str] = set().union(*(_KEYWORDS_BY_TYPE.get(name, ()) for name in types))
    if "number" in types:
        enforced -= _BOUNDS
    if "minimum" in node:
        enforced.discard("exclusiveMinimum")
    if "maximum" in node:
        enforced.discard("exclusiveMaximum")
    if "pattern" in node:
        enforced -= {"format", *_LENGTHS}
    if "format" in node:
        enforced -= _LENGTHS if node["format"] in _FORMATS else {"format"}
    if not set(node.get("required", ())) <= set(node.get("properties", ())):
        enforced.discard("required")
    if not isinstance(node.get("items"), dict):
        enforced -= _KEYWORDS_BY_TYPE["array"]
    return enforced


def _subschemas(node: dict[str, Any]) -> Iterator[Any]:
    for keyword in ("properties", "$defs", "definitions"):
        yield from node.get(keyword, {}).values()
    for keyword in ("oneOf", "anyOf"):
        yield from node.get(keyword, ())
    yield node.get("items")
    yield node.get("additionalProperties")
