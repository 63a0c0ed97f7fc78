"""Turns a job and its result into exported rows: one for the job, one for each choice, or conversations for SFT."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from engine.prompts import Chat, Prompt
from fleet.protocol.jobs import load_prompt, parse_request
from fleet.protocol.json_text import to_fragment
from fleet.protocol.results import OPTIONAL_FIELDS, JobRecord, StoredResult

Row = dict[str, Any]
"""A row's columns. `input` is JSON text, so that it comes back exactly as it was written.

The columns that only JSONL has may be JSON fragments.
"""
Message = dict[str, Any]

_JOB_ONLY_COLUMNS = ("choices", "usage")


def job_row(record: JobRecord, result: StoredResult, model: str) -> Row:
    """Return the row of a whole job. Its `text` and `finish_reason` are those of its first choice."""
    choices = result["choices"]
    text = None
    finish_reason = None
    if choices:
        text = choices[0]["text"]
        finish_reason = choices[0]["finish_reason"]
    row: Row = {
        "custom_id": from_json(record.custom_id_json, cache_strings=False),  # This is faster than `record.custom_id`.
        "status": result["status"],
        "text": text,
        "finish_reason": finish_reason,
        "choices": choices,
        "usage": result["usage"],
        "model": model,
        "revision": result["revision"],
        "seed": record.seed,
        "error": result["error"],
        "input": record.input_json,
    }
    for name in OPTIONAL_FIELDS:
        if name in result:
            row[name] = result[name]
    return row


def choice_rows(record: JobRecord, result: StoredResult, model: str, with_input_columns: bool) -> Iterator[Row]:
    """Yield a row for each choice, with an id of its own and the job's columns.

    With `with_input_columns`, a row also has those columns of the input whose names are not taken.
    """
    job = job_row(record, result, model)
    job_id = job["custom_id"]
    inherited = {name: value for name, value in job.items() if name not in _JOB_ONLY_COLUMNS}
    if with_input_columns:
        _add_input_columns(inherited, record.input_json)
    for choice in result["choices"]:
        row: Row = {"custom_id": f"{job_id}-{choice['index']}", "job_id": job_id, **choice}
        for name, value in inherited.items():
            if name not in row:
                row[name] = value
        yield row


def sft_rows(record: JobRecord, result: StoredResult) -> Iterator[Row]:
    """Yield a conversation for supervised fine-tuning for each choice that ended with `stop`."""
    if not record.request_json:
        return
    request = parse_request(record.request_json)
    options = request["options"]
    messages = _messages_before_answer(load_prompt(request), result)
    if messages is None:
        return
    answer_start: Message = {"role": "assistant", "content": ""}
    if options.get("continue_final_message"):
        answer_start = messages.pop()
    for choice in result["choices"]:
        if choice["finish_reason"] != "stop":
            continue
        answer = answer_start | {"content": answer_start["content"] + choice["text"]}
        if "reasoning" in choice:
            answer["reasoning_content"] = choice["reasoning"]
        row: Row = {"messages": to_fragment([*messages, answer])}
        if options.get("tools"):
            row["tools"] = to_fragment(options["tools"])
        row["custom_id"] = record.custom_id
        row["index"] = choice["index"]
        yield row


def _add_input_columns(row: Row, input_json: str) -> None:
    columns = json.loads(input_json)
    if not isinstance(columns, dict):
        return  # The input was skipped as invalid.
    for name, value in columns.items():
        if name not in row:
            row[name] = to_fragment(value)


def _messages_before_answer(prompt: Prompt, result: StoredResult) -> list[Message] | None:
    """Return the conversation that the choices answer, or None if the prompt is not text, such as token ids."""
    if "messages" in result:
        return result["messages"][:-1]
    if isinstance(prompt, Chat):
        return list(prompt.messages)
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    return None
