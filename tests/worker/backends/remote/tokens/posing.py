"""The answers of vLLM, SGLang and llama.cpp, as their sources make them, for the scripted server to give."""

from benchmarks.servers.scripted_engine import Reply
from tests.models import EOS, VOCAB, byte_tokenizer

CONTEXT_TOKENS = 300
THINK = VOCAB
END_THINK = VOCAB + 1
_BYTES = byte_tokenizer()


def tokenizer_with_markers():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def ids(text):
    return _BYTES.encode(text, add_special_tokens=False)


def pose_as(dialect, engine, tokenizer):
    """Prepare the answers to what a backend asks when it starts."""
    text_key = {"vllm": "prompt", "sglang": "text", "llama.cpp": "content"}[dialect]
    engine.routes["/detokenize"] = lambda request: {text_key: tokenizer.decode(request.body["tokens"])}
    if dialect == "vllm":
        engine.routes["/tokenize"] = lambda request: {"tokens": [5], "max_model_len": CONTEXT_TOKENS}
        engine.replies.append(Reply(body={"choices": [{"token_ids": [5]}]}))
    elif dialect == "sglang":
        engine.routes["/server_info"] = lambda request: {"max_req_input_len": CONTEXT_TOKENS}
        engine.replies.append(Reply(body={"output_ids": [5]}))
    else:
        properties = {"default_generation_settings": {"n_ctx": CONTEXT_TOKENS}, "total_slots": 2}
        engine.routes["/props"] = lambda request: properties
        engine.replies.append(Reply(body={"tokens": [5], "generation_settings": {"logit_bias": [{"token": EOS}]}}))


def script(engine, *answers):
    """Answer the next requests, and then repeat the last answer. Each is a `Reply`, or a function of the request."""
    remaining = list(answers)

    def next_reply(request):
        answer = remaining.pop(0) if len(remaining) > 1 else remaining[0]
        return answer(request) if callable(answer) else answer

    engine.script = next_reply


def vllm(tokens, finish_reason="stop", cached_tokens=0, logprobs=None, **reply):
    """An event for each token, and then the usage. `logprobs` go into the first event."""

    def answer(request):
        events = []
        for count, token in enumerate(tokens, start=1):
            reason = finish_reason if count == len(tokens) else None
            choice = {"index": 0, "token_ids": [token], "finish_reason": reason, "logprobs": logprobs}
            usage = {"prompt_tokens": len(request.body["prompt"]), "completion_tokens": count}
            events.append({"choices": [choice], "usage": usage})
        events.append({"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": cached_tokens}}})
        return Reply(events=events, **reply)

    return answer


def sglang(tokens, finish_reason=None, is_incremental=False, meta=None, **reply):
    """An event for every two tokens. A token's log-probability is minus its id, and 9 is always the likeliest."""

    def answer(request):
        events = []
        for start in range(0, len(tokens), 2):
            so_far = tokens[: start + 2]
            shown = so_far[start:] if is_incremental else so_far
            meta_info = {
                "finish_reason": (finish_reason or {"type": "stop", "matched": EOS}) if so_far == tokens else None,
                "prompt_tokens": len(request.body["input_ids"]),
                "completion_tokens": len(so_far),
                "cached_tokens": 1,
                "output_token_logprobs": [[-token, token, None] for token in shown],
                "output_top_logprobs": [[[-0.5, 9, None]] for _ in shown],
            }
            events.append({"output_ids": shown, "meta_info": meta_info | (meta or {})})
        return Reply(events=events, **reply)

    return answer


def llama_cpp(*entries, **reply):
    """Each entry is a choice's place in the request, how many tokens it has, and its latest text and token."""

    def answer(request):
        common = {"tokens_evaluated": len(request.body["prompt"]), "stop": False}
        events = [
            {"index": place, "tokens_predicted": count, "content": text, "tokens": [token], **common}
            for place, count, text, token in entries
        ]
        return Reply(events=events, sends_done=False, **reply)

    return answer
