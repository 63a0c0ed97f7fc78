"""A job as a line of OpenAI's Batch output."""

from itertools import accumulate

from fleet.protocol.results import JobRecord
from fleet.store.runs import StoredRun
from producer.export.shapes import Row

_UNANSWERED = {"cancelled": "batch_cancelled", "expired": "batch_expired", "timed_out": "request_timeout"}
_OWN_FAULTS = ("engine_crash", "internal_error")


def batch_row(record: JobRecord, outcome: Row, run: StoredRun, created: int) -> Row:
    key = f"{run.id}-{record.number}"
    row: Row = {"id": f"batch_req_{key}", "custom_id": record.custom_id, "response": None, "error": None}

    def answered(status_code: int, body: Row) -> Row:
        return row | {"response": {"status_code": status_code, "request_id": f"req_{key}", "body": body}}

    if (status := outcome["status"]) == "failed":
        error = outcome["error"]
        code, kind = (500, "server_error") if error["code"] in _OWN_FAULTS else (400, "invalid_request_error")
        return answered(code, {"error": error | {"type": kind, "param": None}})
    if status != "succeeded":
        return row | {"error": {"code": _UNANSWERED.get(status, status), "message": f"The job's status is {status}."}}
    is_chat = (record.request_json or "").startswith(('{"messages"', '{"turns"'))
    usage = outcome["usage"]
    body = {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{key}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": created,
        "model": run.model,
        "choices": [
            {"index": choice["index"], "finish_reason": choice["finish_reason"]} | (_chat if is_chat else _text)(choice)
            for choice in outcome["choices"]
        ],
        "usage": {name: usage[name] for name in ("prompt_tokens", "completion_tokens", "total_tokens")}
        | {"prompt_tokens_details": {"cached_tokens": usage["cached_tokens"]}},
    }
    return answered(200, body)


def _chat(choice: Row) -> Row:
    def entry(token: Row) -> Row:
        whole = "\ufffd" not in token["token"]
        return {
            "token": token["token"],
            "logprob": token["logprob"],
            "bytes": [*token["token"].encode()] if whole else None,
        }

    message = {"role": "assistant", "content": choice["text"]}
    message |= {"reasoning_content": choice["reasoning"]} if "reasoning" in choice else {}
    content = [entry(t) | {"top_logprobs": list(map(entry, t["top_logprobs"]))} for t in choice.get("logprobs", ())]
    return {"message": message, "logprobs": {"content": content} if "logprobs" in choice else None}


def _text(choice: Row) -> Row:
    if (tokens := choice.get("logprobs")) is None:
        return {"text": choice["text"], "logprobs": None}
    logprobs = {
        "tokens": [token["token"] for token in tokens],
        "token_logprobs": [token["logprob"] for token in tokens],
        # Parts of characters all read alike. The likeliest comes last, and so stays.
        "top_logprobs": [{top["token"]: top["logprob"] for top in reversed(t["top_logprobs"])} for t in tokens],
        "text_offset": list(accumulate((len(token["token"]) for token in tokens), initial=0))[:-1],
    }
    return {"text": choice["text"], "logprobs": logprobs}
