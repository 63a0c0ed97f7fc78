"""Starting a token backend, and following its jobs."""

import time
from contextlib import contextmanager
from queue import SimpleQueue

from engine.config import EngineConfig
from engine.options import parse_options
from engine.prompts import parse_prompt
from engine.results import Delta
from worker.backends.remote.client.server_client import ServerClient
from worker.backends.remote.server import Caps, Server
from worker.backends.remote.tokens.backend import start_token_backend

WAIT_S = 60


@contextmanager
def token_backend(url, dialect, model, concurrency=None, revision=None, **settings):
    server = Server(url, "scripted", dialect, caps=Caps(concurrency))
    client = ServerClient(server)
    try:
        backend = start_token_backend(client, server, EngineConfig(str(model), **settings), revision)
        yield backend
        backend.close()
    finally:
        client.close()


class Job:
    """A job that has been started. `prompt` is anything that `Engine.submit` takes, or a parsed prompt."""

    def __init__(self, backend, prompt, resume=None, choices=None, **options):
        if isinstance(prompt, str | list):
            prompt = parse_prompt(prompt)
        self.deltas = []
        self._last_events = SimpleQueue()
        self.id = backend.start(prompt, parse_options(options), self._listen, resume, choices=choices)

    def end(self):
        """Wait for the job's last event."""
        return self._last_events.get(timeout=WAIT_S)

    def streamed_text(self, index=0):
        """What a reader of the deltas has, if each one replaces the text from its offset on."""
        text = ""
        for delta in self.deltas:
            if delta.index == index:
                assert delta.offset in (0, len(text))
                text = text[: delta.offset] + delta.text
        return text

    def _listen(self, event):
        if isinstance(event, Delta):
            self.deltas.append(event)
        else:
            self._last_events.put(event)


def generate(backend, prompt, **options):
    return Job(backend, prompt, **options).end()


def wait_until(condition):
    deadline = time.monotonic() + WAIT_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
