"""Refuses a conversation with so many parts that merely handing them to the chat template would take seconds."""

from collections.abc import Sequence
from typing import Any

from engine.errors import RequestError
from engine.prompts import check_message_count
from engine.text.chat.template import TemplateInputs
from engine.text.chat.tool_calls import Message

_MAX_VALUES = 500_000


def check_conversation_size(messages: Sequence[Message], inputs: TemplateInputs) -> None:
    """Raise RequestError for too many messages, or for too many JSON values in them, the tools and the variables."""
    check_message_count(len(messages))
    count = 0
    pending: list[Any] = [*filter(None, (inputs.tools, inputs.variables)), *messages]
    while pending:
        container = pending.pop()
        count += len(container)
        if count > _MAX_VALUES:
            raise RequestError(
                f"the messages, tools and chat_template_kwargs hold more than the limit of {_MAX_VALUES:,} JSON values;"
                " remove some, or write them as text"
            )
        values = container.values() if isinstance(container, dict) else container
        pending += [value for value in values if isinstance(value, (dict, list, tuple))]
