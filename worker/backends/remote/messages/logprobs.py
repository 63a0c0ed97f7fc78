"""Reads the log-probabilities in a server's event, in the layout of either /chat/completions or /completions."""

from itertools import zip_longest
from typing import Any

from engine.results import Alternative, TokenLogprob

_IMPOSSIBLE = -9999.0
"""OpenAI's number for a token without probability. JSON has no infinity, so other servers write null."""


def read_logprobs(logprobs: dict[str, Any], alternatives: int) -> list[TokenLogprob]:
    """Return the event's tokens, each with at most so many alternatives."""
    entries = logprobs.get("content")
    if entries is None:
        entries = _in_chat_layout(logprobs)
    tokens = []
    for entry in entries:
        token = _read_token(entry)
        likeliest = sorted(map(_read_token, entry.get("top_logprobs") or ()), key=lambda other: -other.logprob)
        top_logprobs = tuple(likeliest[:alternatives])
        tokens.append(TokenLogprob(token.token, token.token_id, token.logprob, top_logprobs, bytes=token.bytes))
    return tokens


def _in_chat_layout(logprobs: dict[str, Any]) -> list[dict[str, Any]]:
    """/completions has a list for each field, and a token's alternatives as an object."""
    columns = [logprobs.get(name) or () for name in ("tokens", "token_logprobs", "top_logprobs")]
    entries = []
    for token, logprob, logprob_by_token in zip_longest(*columns):
        top_logprobs = [{"token": text, "logprob": value} for text, value in (logprob_by_token or {}).items()]
        entries.append({"token": token, "logprob": logprob, "top_logprobs": top_logprobs})
    return entries


def _read_token(entry: dict[str, Any]) -> Alternative:
    text = entry["token"]
    if not isinstance(text, str):
        raise TypeError("a token must be text")
    partial_bytes = None
    if entry.get("bytes"):
        decoded = bytes(entry["bytes"]).decode(errors="replace")
        if "\ufffd" in decoded:  # Each server has its own way to write a part of a character.
            text = decoded
            partial_bytes = tuple(entry["bytes"])
    logprob = _IMPOSSIBLE if entry["logprob"] is None else float(entry["logprob"])
    token_id = entry.get("id")  # Only llama.cpp gives it.
    return Alternative(text, token_id if type(token_id) is int else None, logprob, bytes=partial_bytes)
