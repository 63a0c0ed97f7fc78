"""Removes the nulls with which a table pads a row's options, where a null can mean nothing else.

A table gives each object the keys that any row has. The nulls outlast the table: `datasets` writes them to JSONL too.
"""

from typing import Any

from engine.json_values import without_nulls
from engine.option_spellings import OPTION_GROUPS
from producer.intake.jobs.notices import Notices

NULLABLE_KEYWORDS = ("const", "default")
"""The keywords of a JSON schema for which null is a value."""
NAME_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependentRequired")
"""The keywords whose keys are names that the schema's author chose."""
SCHEMA_OPTIONS = ("tools", "response_format", "structured_outputs", "guided_json", "json_schema")
"""The options that hold JSON schemas."""

_VALUE_KEYWORDS = (*NULLABLE_KEYWORDS, "enum", "examples")
_FLAT_OPTIONS = ("logit_bias", "chat_template_kwargs")


def without_padding(options: dict[str, Any], notices: Notices) -> dict[str, Any]:
    """Return a row's options as they were before a table padded them."""
    cleaned = {}
    for name, value in options.items():
        if name in SCHEMA_OPTIONS:
            value = _clean_option(name, value, notices)
        elif name in _FLAT_OPTIONS and isinstance(value, dict):
            value = without_nulls(value)
        elif name in OPTION_GROUPS and isinstance(value, dict):
            value = without_padding(value, notices)
        cleaned[name] = value
    return cleaned


def _clean_option(name: str, value: Any, notices: Notices) -> Any:
    cleaner = _SchemaCleaner()
    cleaned = cleaner.clean(value)
    # A default does not change what a constraint allows, but the model reads a tool's.
    doubtful = cleaner.kept_nulls if name == "tools" else cleaner.kept_nulls - {"default"}
    if cleaner.found_padding and doubtful:
        notices.warn(
            f"null keyword in {name}",
            f'{name} is padded with nulls, as by a table, so its "{min(doubtful)}": null may be padding too.'
            f" It is kept. To leave no doubt, store {name} as JSON text.",
        )
    return cleaned


class _SchemaCleaner:
    """Walks a JSON schema, and the objects around it, such as a tool's definition."""

    def __init__(self) -> None:
        self.found_padding = False
        self.kept_nulls: set[str] = set()

    def clean(self, node: Any, keys_are_names: bool = False) -> Any:
        if isinstance(node, list):
            return [self.clean(item) for item in node]
        if not isinstance(node, dict):
            return node
        cleaned = {}
        for key, value in node.items():
            keyword = None if keys_are_names else key
            if value is None and not _can_be_null(keyword, node):
                self.found_padding = True
                continue
            if value is None:
                self.kept_nulls.add(key)
            if keyword not in _VALUE_KEYWORDS:
                value = self.clean(value, keys_are_names=keyword in NAME_KEYWORDS)
            cleaned[key] = value
        return cleaned


def _can_be_null(keyword: str | None, schema: dict[str, Any]) -> bool:
    """No author writes a `const` of null beside a type that excludes it, since nothing would satisfy both."""
    if keyword != "const":
        return keyword in NULLABLE_KEYWORDS
    types = schema.get("type")
    return types in (None, "null") or (isinstance(types, list) and "null" in types)
