"""Turns a job and its result into a line of the output file of OpenAI's Batch API."""

from fleet.protocol.jobs import is_conversation, parse_request
from fleet.protocol.results import JobRecord, StoredAlternative, StoredChoice, StoredError, StoredLogprob, StoredResult
from fleet.store.runs import StoredRun
from producer.export.job import Job
from producer.export.rows import Row

_ERROR_CODE_OF_STATUS = {"cancelled": "batch_cancelled", "expired": "batch_expired", "timed_out": "request_timeout"}
_SERVER_ERROR_CODES = ("engine_crash", "internal_error", "result_not_stored", "unreadable_job", "worker_crash")
_REPLACEMENT_CHARACTER = "\ufffd"


def batch_row(job: Job, run: StoredRun, created: int) -> Row:
    """Return a job's line. One that succeeded or failed has a `response`, and any other has only an `error`.

    `created` is the time at which the run was made, in seconds since 1970.
    """
    record = job.record
    result = job.result
    job_key = f"{run.id}-{record.number}"
    row: Row = {"id": f"batch_req_{job_key}", "custom_id": job.custom_id, "response": None, "error": None}
    row["warnings"] = result.get("warnings", [])
    status = result["status"]
    if status == "succeeded":
        status_code = 200
        body = _completion(record, result, job_key, run.model, created)
    elif status == "failed" and result["error"]:
        status_code, body = _error_response(result["error"])
    else:
        row["error"] = {"code": _ERROR_CODE_OF_STATUS.get(status, status), "message": f"The job's status is {status}."}
        return row
    row["response"] = {"status_code": status_code, "request_id": f"req_{job_key}", "body": body}
    return row


def _error_response(error: StoredError) -> tuple[int, Row]:
    """Return the HTTP status and the body for a job that failed."""
    if error["code"] in _SERVER_ERROR_CODES:
        status_code = 500
        error_type = "server_error"
    else:
        status_code = 400
        error_type = "invalid_request_error"
    return status_code, {"error": {**error, "type": error_type, "param": None}}


def _completion(record: JobRecord, result: StoredResult, job_key: str, model: str, created: int) -> Row:
    """Return a chat completion if the prompt was a conversation, and otherwise a text completion."""
    if record.request_json and is_conversation(parse_request(record.request_json)):
        id_prefix = "chatcmpl"
        object_type = "chat.completion"
        choices = [_chat_choice(choice) for choice in result["choices"]]
    else:
        id_prefix = "cmpl"
        object_type = "text_completion"
        choices = [_text_choice(choice) for choice in result["choices"]]
    usage = result["usage"]
    return {
        "id": f"{id_prefix}-{job_key}",
        "object": object_type,
        "created": created,
        "model": model,
        "choices": choices,
        "usage": {
            "prompt_tokens": usage["prompt_tokens"],
            "completion_tokens": usage["completion_tokens"],
            "total_tokens": usage["total_tokens"],
            "prompt_tokens_details": {"cached_tokens": usage["cached_tokens"]},
        },
    }


def _chat_choice(choice: StoredChoice) -> Row:
    message = {"role": "assistant", "content": choice["text"]}
    if "reasoning" in choice:
        message["reasoning_content"] = choice["reasoning"]
    logprobs = None
    if "logprobs" in choice:
        logprobs = {"content": [_chat_logprob(token) for token in choice["logprobs"]]}
    return {
        "index": choice["index"],
        "finish_reason": choice["finish_reason"],
        "message": message,
        "logprobs": logprobs,
    }


def _chat_logprob(token: StoredLogprob) -> Row:
    entry = _chat_token(token)
    entry["top_logprobs"] = [_chat_token(alternative) for alternative in token["top_logprobs"]]
    return entry


def _chat_token(token: StoredAlternative) -> Row:
    """Earlier versions stored a part of a character only as the replacement character, so its bytes are unknown."""
    text = token["token"]
    token_bytes = token.get("bytes")
    if token_bytes is None and _REPLACEMENT_CHARACTER not in text:
        token_bytes = list(text.encode())
    return {"token": text, "logprob": token["logprob"], "bytes": token_bytes}


def _text_choice(choice: StoredChoice) -> Row:
    logprobs = None
    if "logprobs" in choice:
        logprobs = _text_logprobs(choice["logprobs"])
    return {
        "index": choice["index"],
        "finish_reason": choice["finish_reason"],
        "text": choice["text"],
        "logprobs": logprobs,
    }


def _text_logprobs(tokens: list[StoredLogprob]) -> Row:
    text_offsets = []
    offset = 0
    for token in tokens:
        text_offsets.append(offset)
        offset += len(token["token"])
    return {
        "tokens": [token["token"] for token in tokens],
        "token_logprobs": [token["logprob"] for token in tokens],
        "top_logprobs": [_logprobs_by_text(token["top_logprobs"]) for token in tokens],
        "text_offset": text_offsets,
    }


def _logprobs_by_text(alternatives: list[StoredAlternative]) -> dict[str, float]:
    """Tokens that are parts of characters all have the same text. The likeliest is written last, so that it stays."""
    return {alternative["token"]: alternative["logprob"] for alternative in reversed(alternatives)}
