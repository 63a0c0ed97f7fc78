"""A job as a line of OpenAI's Batch output."""

from itertools import accumulate

from fleet.outcomes import Record
from fleet.store.runs import Run
from producer.export.shapes import Row


def batch_row(record: Record, outcome: Row, run: Run, created: int) -> Row:
    key = f"{run.id}-{record.number}"
    row: Row = {"id": f"batch_req_{key}", "custom_id": record.custom_id, "response": None, "error": None}
    if (status := outcome["status"]) != "succeeded":
        return row | {"error": outcome["error"] or {"code": status, "message": f"The job's status is {status}."}}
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
    return row | {"response": {"status_code": 200, "request_id": f"req_{key}", "body": body}}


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
