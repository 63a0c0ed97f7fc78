"""Fails a job if the chat template left out a part of its messages."""

import json
import re
from collections.abc import Iterable, Sequence

from engine.errors import RequestError
from engine.limits import check_time
from engine.text.chat.roles import standard_role
from engine.text.chat.template import ChatTemplate, TemplateInputs, TemplateSource, text_of
from engine.text.chat.tool_calls import Message, calls_of

_WORD = re.compile(r"\w+")


def check_texts(messages: Sequence[Message], prompt: str, template: ChatTemplate, inputs: TemplateInputs) -> None:
    """Raise RequestError if the template dropped or cut a text because of what it says, which a probe cannot show."""
    last_start = 0
    for position, message in enumerate(messages):
        check_time()
        text = text_of(message)
        start = prompt.find(text, last_start)  # Searching from the beginning each time would be quadratic.
        if start >= 0:
            last_start = start
        elif text not in prompt and not _is_only_rewritten(message, prompt, template.source(inputs)):
            raise lost_part_error("text", position, message)


def lost_part_error(kind: str, position: int, message: Message) -> RequestError:
    """The error of a job whose message at this index lost its text or a tool call."""
    if kind != "text":
        what = "a tool call"
        remedy = "use a model whose template supports these calls, or write them as text"
    elif calls_of(message):
        what = "the text beside the tool calls"
        remedy = "remove that text, or move it to a message of its own"
    else:
        what = "some or all of the text"
        remedy = "give it a role and a place that the template supports, or merge it into another message"
    return RequestError(
        f"the chat template leaves out {what} of message {position + 1}, whose role is {message['role']!r:.40},"
        f" so the model would not see it; {remedy}",
        "message_dropped",
    )


def _is_only_rewritten(message: Message, prompt: str, source: TemplateSource) -> bool:
    """Whether a text that is not in the prompt as it stands was merely escaped or tidied, or lost its reasoning."""
    text = text_of(message)
    is_answer = standard_role(message["role"]) == "assistant"
    if is_answer and (calls_of(message) or source.end_of_markers(text)):
        return True
    for marker in source.markers:
        text = text.replace(marker, " ")
    words = (match[0] for match in _WORD.finditer(text))
    escaped_words = (json.dumps(match[0])[1:-1] for match in _WORD.finditer(text))
    return _occur_in_order(words, prompt) or _occur_in_order(escaped_words, prompt)


def _occur_in_order(words: Iterable[str], prompt: str) -> bool:
    prompt = _without_case(prompt)
    position = 0
    for word in map(_without_case, words):
        check_time()
        position = prompt.find(word, position)
        if position < 0:
            return False
        position += len(word)
    return True


def _without_case(text: str) -> str:
    return text.upper().casefold()  # Folding alone would tell the dotless i from its capital.
