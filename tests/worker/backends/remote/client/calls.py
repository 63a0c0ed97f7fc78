"""A minimal `Call`, and a client that sends such calls from a test's thread."""

import asyncio

from worker.backends.remote.client.server_client import ServerClient
from worker.backends.remote.server import Server

TEXT = "This is a scripted answer."


class ChatCall:
    """Asks for a chat completion, and starts over after a failed try."""

    def __init__(self, url, content="Hello", urgent=False, tokens=20):
        self.url = f"{url}/chat/completions"
        self.content = content
        self.urgent = urgent
        self.expected_tokens = self.used_tokens = tokens
        self.is_complete = False
        self.text = ""
        self.failed_tries = 0

    def begin_try(self):
        self.text = ""
        return {"model": "scripted", "messages": [{"role": "user", "content": self.content}], "stream": True}

    def take_event(self, event):
        [choice] = event["choices"]
        piece = (choice.get("delta") or choice["message"])["content"]
        self.text += piece
        self.is_complete = choice.get("finish_reason") is not None
        return int(bool(piece))

    def end_failed_try(self):
        self.failed_tries += 1


class Caller(ServerClient):
    def __init__(self, url, **settings):
        self.server = Server(url, "scripted", **settings)
        super().__init__(self.server)

    def start(self, content="Hello", call_class=ChatCall, **settings):
        """Return a future of the complete call."""
        call = call_class(self.server.url, content, **settings)

        async def send():
            await self.send(call)
            return call

        return asyncio.run_coroutine_threadsafe(send(), self.loop)

    def ask(self, content="Hello", **settings):
        return self.start(content, **settings).result(30)
