"""Reads and rewrites the tools of a job, and the tool calls in its messages."""

import json
from collections.abc import Mapping
from typing import Any

Message = dict[str, Any]


def calls_of(message: Message) -> list[Any]:
    """The tool calls of a message."""
    calls = message.get("tool_calls")
    return calls if isinstance(calls, list) else []


def function_of(item: object) -> Mapping[str, Any]:
    """The part of a tool or a call that has its name. OpenAI's chat format nests it, and other formats do not."""
    if not isinstance(item, Mapping):
        return {}
    function = item.get("function")
    return function if isinstance(function, Mapping) else item


def with_function_fields(item: Any, fields: Mapping[str, Any]) -> Any:
    """A copy of a tool or a call, in which the function has these fields."""
    if not fields:
        return item
    function = function_of(item)
    if function is item:
        return {**item, **fields}
    return {**item, "function": {**function, **fields}}


def with_arguments_as_text(message: Message) -> Message:
    """The message with the arguments of its tool calls as JSON text, which is how OpenAI writes them."""
    calls = calls_of(message)
    if not calls:
        return message
    return {**message, "tool_calls": [_call_with_text(call) for call in calls]}


def _call_with_text(call: object) -> object:
    arguments = function_of(call).get("arguments", "")
    if isinstance(arguments, str):
        return call
    return with_function_fields(call, {"arguments": json.dumps(arguments, ensure_ascii=False, default=str)})
