"""The rows that a job gives in an export."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from engine.prompts import Chat
from fleet.protocol.jobs import load_prompt
from fleet.protocol.results import ON_REQUEST, JobRecord

Row = dict[str, Any]


def job_row(record: JobRecord, outcome: Row, model: str) -> Row:
    """Its `input` is still JSON, so that it comes back exactly as it was written."""
    first = outcome["choices"][0] if outcome["choices"] else {}
    row = {
        "custom_id": from_json(record.custom_id_json, cache_strings=False),
        "status": outcome["status"],
        "text": first.get("text"),
        "finish_reason": first.get("finish_reason"),
        "choices": outcome["choices"],
        "usage": outcome["usage"],
        "model": model,
        "revision": outcome["revision"],
        "seed": record.seed,
        "error": outcome["error"],
        "input": record.input_json,
    }
    for name in ON_REQUEST:
        if name in outcome:
            row[name] = outcome[name]
    return row


def choice_rows(record: JobRecord, outcome: Row, model: str, flat: bool) -> Iterator[Row]:
    """Each has an id of its own. If `flat`, it also has the input's columns whose names are free."""
    job, row = job_row(record, outcome, model), json.loads(record.input_json) if flat else None
    shared = {name: value for name, value in job.items() if name not in ("choices", "usage")}
    for choice in outcome["choices"]:
        own = {"custom_id": f"{job['custom_id']}-{choice['index']}", "job_id": job["custom_id"], **choice}
        for columns in (shared, row if isinstance(row, dict) else {}):
            own |= {name: value for name, value in columns.items() if name not in own}
        yield own


def sft_rows(record: JobRecord, outcome: Row) -> Iterator[Row]:
    """A conversation for each choice that ended by itself. A text prompt is the user's message."""
    if not record.request_json:
        return
    request = from_json(record.request_json)
    prompt, options = load_prompt(request), request["options"]
    if "messages" in outcome:
        asked = outcome["messages"][:-1]
    elif isinstance(prompt, Chat | str):
        asked = list(prompt.messages) if isinstance(prompt, Chat) else [{"role": "user", "content": prompt}]
    else:
        return
    begun = asked.pop() if options.get("continue_final_message") else {"role": "assistant", "content": ""}
    for choice in outcome["choices"]:
        if choice["finish_reason"] == "stop":
            answer = begun | {"content": begun["content"] + choice["text"]}
            answer |= {"reasoning_content": choice["reasoning"]} if "reasoning" in choice else {}
            tools = {"tools": options["tools"]} if options.get("tools") else {}
            yield {"messages": [*asked, answer], **tools, "custom_id": record.custom_id, "index": choice["index"]}
