"""The kinds of prompt, and their validation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from engine.errors import RequestError


@dataclass(frozen=True, slots=True)
class Chat:
    """Messages for the model's chat template."""

    messages: tuple[dict[str, Any], ...]


@dataclass(frozen=True, slots=True)
class Turns:
    """A user's messages, which are answered one after another."""

    opening: tuple[dict[str, Any], ...]
    questions: tuple[str, ...]

    def chat(self, answers: Sequence[str]) -> Chat:
        """Up to the first question without an answer."""
        messages = [*self.opening, {"role": "user", "content": self.questions[0]}]
        for answer, question in zip(answers, self.questions[1:], strict=False):
            messages += {"role": "assistant", "content": answer}, {"role": "user", "content": question}
        return Chat(tuple(messages))


@dataclass(frozen=True, slots=True)
class Continuation:
    """A step of a session. The engine holds its blocks under the session's name, until `Engine.release`."""

    session: str
    history: tuple[int, ...]
    addition: str | tuple[int, ...] | Chat | None
    output_from: int | None = None
    """Where the history's first output began. The presence and frequency penalties count from there."""
    max_length: int | None = None


Prompt = str | tuple[int, ...] | Chat | Turns | Continuation


def parse_prompt(value: object) -> str | tuple[int, ...] | Chat:
    """Validate text, a list of token ids or a list of messages."""
    if isinstance(value, str | Chat):
        return value
    if isinstance(value, (list, tuple)):
        if all(type(item) is int for item in value):
            return tuple(value)
        if all(isinstance(item, Mapping) for item in value):
            return parse_chat(value)
    raise RequestError(f"prompt must be text or a list of token ids; got {value!r:.60}")


def parse_chat(value: object) -> Chat:
    if not isinstance(value, (list, tuple)) or not value:
        raise RequestError(f'messages must be a list of {{"role", "content"}} objects; got {value!r:.60}')
    return Chat(tuple([_message(number, item) for number, item in enumerate(value, 1)]))


def _message(number: int, message: object) -> dict[str, Any]:
    if type(message) is dict and len(message) == 2 and type(message.get("role")) is type(message.get("content")) is str:
        return message
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f'message {number} must be an object with a "role" and a "content"')
    content = message.get("content")
    if isinstance(calls := message.get("tool_calls"), list):
        message, content = {**message, "tool_calls": [_tool_call(number, call) for call in calls]}, content or ""
    if isinstance(content, list):
        content = "\n".join(_text_of_part(number, part) for part in content)
    if not isinstance(content, str):
        raise RequestError(f'the "content" of message {number} must be text; got {content!r:.60}')
    # A table gives every message the keys that any has, and a template would take a null for a value.
    return {key: value for key, value in message.items() if value is not None} | {"content": content}


def _tool_call(number: int, call: object) -> object:
    """OpenAI writes a call's arguments as JSON text, and templates take an object."""
    match call:
        case {"function": {"arguments": str(text), **function}, **rest}:
            try:
                return {**rest, "function": {**function, "arguments": from_json(text or "{}", allow_inf_nan=False)}}
            except ValueError as error:
                raise RequestError(f"the arguments of a tool call in message {number} are no JSON: {error}") from None
    return call


def _text_of_part(number: int, part: object) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
    if isinstance(part, Mapping) and kind == "text" and isinstance(text := part.get("text"), str):
        return text
    raise RequestError(f'message {number} has a part of type {kind!r:.40}; only {{"type", "text"}} is supported')
