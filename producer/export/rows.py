"""Turns a job and its result into exported rows: one for the job, or one for each choice."""

import json
from collections.abc import Iterator
from typing import Any

from orjson import Fragment
from pydantic_core import from_json

from engine.job_warnings import EXPLANATIONS
from fleet.protocol.json_text import to_fragment
from fleet.protocol.results import OPTIONAL_FIELDS, JobRecord, StoredResult

Row = dict[str, Any]
"""A row's columns. `input` is JSON text, so that it comes back exactly as it was written.

`seen_prompt`, and the columns that only JSONL has, may be or hold JSON fragments.
"""

_JOB_ONLY_COLUMNS = ("choices", "usage")
# This keeps a number as it was written. As a float, 1e999 would be written as Infinity, which is not JSON.
_EXACT_NUMBERS = json.JSONDecoder(parse_float=Fragment, parse_int=Fragment, parse_constant=lambda _: None)


def job_row(record: JobRecord, result: StoredResult, model: str) -> Row:
    """Return the row of a whole job. Its `text` and `finish_reason` are those of its first choice."""
    if '"bytes":' in record.outcome_json:
        _remove_token_bytes(result)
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
        "warnings": result.get("warnings", []),
        "input": record.input_json,
    }
    for name in OPTIONAL_FIELDS:
        if name in result:
            row[name] = result[name]
    if "seen_prompt" in result:
        row["seen_prompt"] = to_fragment(result["seen_prompt"])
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


def _add_input_columns(row: Row, input_json: str) -> None:
    columns = _EXACT_NUMBERS.decode(input_json)
    if not isinstance(columns, dict):
        return  # The input was skipped as invalid.
    for name, value in columns.items():
        if name not in row and name != "seen_prompt":  # An earlier run's would pass for this run's.
            row[name] = value
    # Earlier versions gave this name to the input's column, so that keeps it unless it comes from an export.
    if "warnings" in columns and not _holds_warning_codes(columns["warnings"]):
        row["warnings"] = columns["warnings"]


def _holds_warning_codes(value: object) -> bool:
    return isinstance(value, list | dict) and all(isinstance(item, str) and item in EXPLANATIONS for item in value)


def _remove_token_bytes(result: StoredResult) -> None:
    """Only a few tokens have stored bytes, and a field that is so rare would keep datasets from loading the export."""
    tokens = [token for token in result.get("prompt_logprobs", ()) if token]
    for choice in result["choices"]:
        tokens.extend(choice.get("logprobs", ()))
    for token in tokens:
        token.pop("bytes", None)
        for alternative in token["top_logprobs"]:
            alternative.pop("bytes", None)
