"""The installed commands, run as a user would against a home of the test's own."""

import json
import sys
from contextlib import contextmanager
from pathlib import Path

from benchmarks.sandbox import Sandbox

ROOT = Path(__file__).parent.parent


class Site(Sandbox):
    def __init__(self, folder, programs=Path(sys.executable).parent, **variables):
        super().__init__(folder, **{"THREADS": "1"} | variables)
        self.programs = programs

    def argv(self, program):
        return [self.programs / program]

    def read(self, name):
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]

    @contextmanager
    def subscribed(self, channel):
        """Gives a function that reads events from a plain subscription, up to one that `last` accepts."""
        with self.redis() as client, client.pubsub() as subscription:
            subscription.subscribe(channel)
            assert subscription.get_message(timeout=10)["type"] == "subscribe"

            def read(last=lambda event: event["type"] == "run_done"):
                events = []
                while True:
                    message = subscription.get_message(timeout=120)
                    frame = json.loads(message["data"])["events"]
                    events += frame
                    if any(map(last, frame)):
                        return events

            yield read
