"""Turns a job and its result into conversations for supervised fine-tuning."""

from collections.abc import Iterator
from typing import Any

from engine.prompts import Chat, Prompt, Turns
from fleet.protocol.jobs import load_prompt, parse_request
from fleet.protocol.json_text import to_fragment
from fleet.protocol.results import JobRecord, StoredResult
from producer.export.gaps import Gaps
from producer.export.rows import Row

Message = dict[str, Any]


def sft_rows(record: JobRecord, result: StoredResult, gaps: Gaps) -> Iterator[Row]:
    """Yield a conversation for each choice that ended with `stop`. Its prompt is the one that the model saw."""
    choices = [choice for choice in result["choices"] if choice["finish_reason"] == "stop"]
    if not choices or not record.request_json:
        return
    request = parse_request(record.request_json)
    options = request["options"]
    prompt = load_prompt(request)
    messages = _messages_before_answer(prompt, result)
    if messages is None:
        return
    if _was_cut_in_unknown_way(prompt, result):
        gaps["unknown_cut"] += 1
        return
    answer_start: Message = {"role": "assistant", "content": ""}
    if options.get("continue_final_message"):
        answer_start = messages.pop()
    elif _ends_with_answer(messages, result) and not options.get("add_generation_prompt"):
        gaps["already_answered"] += 1
        return
    for choice in choices:
        answer = answer_start | {"content": answer_start["content"] + choice["text"]}
        if "reasoning" in choice:
            answer["reasoning_content"] = choice["reasoning"]
        row: Row = {"messages": to_fragment([*messages, answer])}
        if options.get("tools"):
            row["tools"] = to_fragment(options["tools"])
        row["custom_id"] = record.custom_id
        row["index"] = choice["index"]
        row["warnings"] = result.get("warnings", [])
        yield row


def _messages_before_answer(prompt: Prompt, result: StoredResult) -> list[Message] | None:
    """Return the conversation that the choices answer, or None if the prompt is not text, such as token ids."""
    seen_prompt = result.get("seen_prompt")
    if isinstance(seen_prompt, list):
        return list(seen_prompt)
    if "messages" in result:
        return result["messages"][:-1]
    if isinstance(prompt, Chat):
        return list(prompt.messages)
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt if seen_prompt is None else seen_prompt}]
    return None


def _was_cut_in_unknown_way(prompt: Prompt, result: StoredResult) -> bool:
    """Earlier versions did not store a cut prompt. And a conversation that was cut across its markers is only text."""
    if not result.get("truncated_tokens"):
        return False
    expected_type = list if isinstance(prompt, Chat | Turns) else str
    return not isinstance(result.get("seen_prompt"), expected_type)


def _ends_with_answer(messages: list[Message], result: StoredResult) -> bool:
    """The warning also covers other names of the role, but results of earlier versions have no warnings."""
    return "already_answered" in result.get("warnings", ()) or messages[-1]["role"] == "assistant"
