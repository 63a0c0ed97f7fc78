"""Rewrites a message of ShareGPT or of LLaMA-Factory in OpenAI's shape, which is the one that chat templates know."""

from collections.abc import Mapping
from typing import Any

from engine.errors import RequestError
from engine.json_values import decode_if_text
from engine.text.chat.roles import standard_role

_TOOL_CALL_PARTS = ("tool_call", "tool_calls")
_PART_TYPES = ("text", "reasoning", *_TOOL_CALL_PARTS)


def in_openai_shape(number: int, message: Mapping[str, Any]) -> Mapping[str, Any]:
    """`number` names the message in a RequestError. A message of any other shape comes back as it is."""
    if message.get("role") is None and isinstance(message.get("from"), str):
        message = _from_sharegpt(number, message)
    content = message.get("content")
    if isinstance(content, list) and content and all(map(_is_part_with_value, content)):
        return _from_parts(number, message)
    return message


def _from_sharegpt(number: int, message: Mapping[str, Any]) -> dict[str, Any]:
    """ShareGPT writes {"from": "human", "value": "Hi"}."""
    others = {key: item for key, item in message.items() if key not in ("from", "value", "role", "content")}
    value = message.get("value")
    if message["from"] == "function_call":
        return {"role": "assistant", "content": "", "tool_calls": _tool_calls(number, value), **others}
    if not isinstance(value, str | list):
        raise RequestError(f'the "value" of message {number} must be text, but it is {value!r:.60}')
    return {"role": standard_role(message["from"]), "content": value, **others}


def _is_part_with_value(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("value"), str) and part.get("text") is None


def _from_parts(number: int, message: Mapping[str, Any]) -> dict[str, Any]:
    """LLaMA-Factory writes [{"type": "text", "value": "Hi"}], and puts nothing between the texts."""
    parts = message["content"]
    for part in parts:
        if part.get("type") not in _PART_TYPES:
            raise RequestError(
                f"message {number} has a part of type {part.get('type')!r:.40},"
                " but only text, reasoning and tool_call are supported"
            )
    rewritten = {**message, "content": "".join(part["value"] for part in parts if part["type"] == "text")}
    reasoning = "".join(part["value"] for part in parts if part["type"] == "reasoning")
    if reasoning:
        rewritten["reasoning_content"] = reasoning
    calls = [call for part in parts if part["type"] in _TOOL_CALL_PARTS for call in _tool_calls(number, part["value"])]
    if calls:
        rewritten["tool_calls"] = calls
    return rewritten


def _tool_calls(number: int, value: object) -> list[dict[str, Any]]:
    """Both write a call, or a list of calls, as JSON text."""
    decoded = decode_if_text(value)
    calls = decoded if isinstance(decoded, list) else [decoded]
    if not calls or not all(isinstance(call, Mapping) and isinstance(call.get("name"), str) for call in calls):
        raise RequestError(
            f'a tool call in message {number} must be JSON with a "name" and "arguments", but it is {value!r:.60}'
        )
    return [{"type": "function", "function": {"arguments": {}, **call}} for call in calls]
