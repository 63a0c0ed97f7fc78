"""`Probe`, a trivial request that shows whether a server fails on every request, or only on some rows."""

from typing import Any

from worker.backends.remote.server import Server

_TOKENS = 16
_TEXT = "Hi"


class Probe:
    """A `Call` for one token. No form of it suits every server and model, so after a failure it takes the next."""

    urgent = True
    expected_tokens = _TOKENS
    used_tokens = _TOKENS

    def __init__(self, server: Server) -> None:
        messages = [{"role": "user", "content": _TEXT}]
        self._server = server
        self._forms: list[tuple[str, dict[str, Any]]] = [
            ("chat/completions", {"messages": messages, "max_tokens": 1}),
            ("chat/completions", {"messages": messages, "max_completion_tokens": _TOKENS}),
            ("completions", {"prompt": _TEXT, "max_tokens": 1}),
        ]
        self.url = f"{server.url}/chat/completions"
        self.is_complete = False

    def begin_try(self) -> dict[str, Any]:
        self.is_complete = False
        _, fields = self._forms[0]
        return {"model": self._server.model, "stream": True, **fields}

    def take_event(self, event: dict[str, Any]) -> int:
        """It counts no tokens, so that its quick answer is not taken for the speed of real requests."""
        choices = event.get("choices")
        for choice in choices if isinstance(choices, list) else []:
            if isinstance(choice, dict) and choice.get("finish_reason") in ("stop", "length"):
                self.is_complete = True
        return 0

    def end_failed_try(self) -> None:
        self._forms.append(self._forms.pop(0))
        path, _ = self._forms[0]
        self.url = f"{self._server.url}/{path}"
