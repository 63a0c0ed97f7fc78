"""What the scripted engine receives and what it is told to answer, and the JSON of those answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]

ANSWER = ("This", " is", " a", " scripted", " answer", ".")
PROMPT_TOKENS = 10
"""The usage of a prompt that is not token ids."""


@dataclass(slots=True)
class Request:
    """One request, as the server has received it."""

    path: str
    query: str
    headers: Mapping[str, str]
    body: Any
    """Its JSON, or None for a GET."""
    received_at: float
    """The value of `time.monotonic`."""
    was_abandoned: bool = False
    """Whether the client closed the connection before the answer was complete."""

    @property
    def text(self) -> str:
        """The content of the last message, or the prompt."""
        if "messages" in self.body:
            return str(self.body["messages"][-1]["content"])
        return str(self.body.get("prompt"))


@dataclass(frozen=True, slots=True)
class Reply:
    """How to answer one request. By default, each choice gets `pieces`, as far as `max_tokens` allows."""

    pieces: Sequence[str] = ANSWER
    """Each piece is one event, and counts as one token."""
    finish_reason: str = "stop"
    events: Sequence[Json | bytes] | None = None
    """The events to send instead. Bytes are sent as they are."""
    status: int = 200
    body: Any = None
    """JSON or bytes to send instead of a stream. With an error status, a string is the message of an OpenAI error."""
    headers: Mapping[str, str] = field(default_factory=dict)
    ignores_stream: bool = False
    """Whether to answer with one JSON object, even if the request asks for a stream."""
    delay_s: float = 0
    """How long to be silent before the headers."""
    event_delay_s: float = 0
    """How long to wait before each event."""
    cut_after: int | None = None
    """The number of events after which the connection is dropped."""
    hang_after: int | None = None
    """The number of events after which the server is silent, until `ScriptedEngine.resume` is called."""
    sends_done: bool = True


def error_body(status: int, message: str) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


class Completion:
    """The answer to a request for a chat completion or a completion. `token_id` gives the id of a piece."""

    def __init__(self, request: Request, reply: Reply, token_id: Callable[[str], int]) -> None:
        body = request.body
        self._body = body
        self._token_id = token_id
        self._is_chat = "messages" in body
        self._indexes = range(body.get("n") or 1)
        max_tokens = body.get("max_tokens") or body.get("max_completion_tokens")
        self._pieces = reply.pieces[:max_tokens]
        self._finish_reason = reply.finish_reason
        if len(self._pieces) < len(reply.pieces):
            self._finish_reason = "length"

    def events(self) -> list[Json]:
        """One event for each piece of each choice, then one with each choice's finish reason, and then the usage."""
        stream_options = self._body.get("stream_options") or {}
        choices = [self._choice(index, [piece], None) for piece in self._pieces for index in self._indexes]
        token_count = len(choices)
        choices += [self._choice(index, [], self._finish_reason) for index in self._indexes]
        events = [self._envelope([choice], "chat.completion.chunk") for choice in choices]
        if stream_options.get("continuous_usage_stats"):
            for position, event in enumerate(events):
                event["usage"] = self._usage(min(position + 1, token_count))
        if stream_options.get("include_usage"):
            events.append(self._envelope([], "chat.completion.chunk") | {"usage": self._usage(token_count)})
        return events

    def whole(self) -> Json:
        choices = [self._choice(index, self._pieces, self._finish_reason, "message") for index in self._indexes]
        usage = self._usage(len(self._pieces) * len(choices))
        return self._envelope(choices, "chat.completion") | {"usage": usage}

    def _choice(self, index: int, pieces: Sequence[str], finish_reason: str | None, key: str = "delta") -> Json:
        choice: Json = {"index": index, "finish_reason": finish_reason}
        if self._is_chat:
            choice[key] = {"role": "assistant", "content": "".join(pieces)}
        else:
            choice["text"] = "".join(pieces)
        if self._body.get("return_token_ids"):
            choice["token_ids"] = [self._token_id(piece) for piece in pieces]
        return choice

    def _envelope(self, choices: list[Json], chat_kind: str) -> Json:
        kind = chat_kind if self._is_chat else "text_completion"
        return {"id": "scripted", "object": kind, "created": 0, "model": self._body.get("model"), "choices": choices}

    def _usage(self, completion_tokens: int) -> Json:
        prompt = self._body.get("prompt")
        prompt_tokens = len(prompt) if isinstance(prompt, list) else PROMPT_TOKENS
        total_tokens = prompt_tokens + completion_tokens
        return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total_tokens}
