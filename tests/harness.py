"""The installed commands, run as a user would against a home of the test's own."""

import atexit
import base64
import json
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from benchmarks.fleets.sandbox import Sandbox
from fleet.local.flower import running_flower
from tests import fork_server

ROOT = Path(__file__).parent.parent
_OWN_PROGRAMS = Path(sys.executable).parent


def fetch(request):
    """The body of a local web page. It uses no proxy, whatever the environment says."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(request, timeout=30) as response:
        return response.read()


class Site(Sandbox):
    """A working folder with a home of its own. `variables` are TOKENMILL_* variables, without that prefix."""

    def __init__(self, folder, programs=_OWN_PROGRAMS, **variables):
        variables.setdefault("THREADS", "1")
        super().__init__(folder, **variables)
        self.programs = programs

    def argv(self, program):
        if program.startswith("benchmarks."):
            return super().argv(program)
        if program == "fork_server":
            return fork_server.client_command()
        return [self.programs / program]

    def run(self, program, *arguments, expect=0):
        if program in fork_server.PROGRAMS and self.programs == _OWN_PROGRAMS and fork_server.can_serve(self.env):
            return super().run("fork_server", self.programs / program, *arguments, expect=expect)
        return super().run(program, *arguments, expect=expect)

    def read(self, name):
        """The rows of a JSONL file in the working folder."""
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

    def ask_flower(self, path, password=None, post=False):
        """Call Flower's JSON API, by default with the right password."""
        flower = running_flower(self.servers.home)
        login = base64.b64encode(f"{flower.user}:{password or flower.password}".encode()).decode()
        body = b"" if post else None
        request = urllib.request.Request(flower.url + path, body, {"Authorization": f"Basic {login}"})
        return json.loads(fetch(request))


def prepared_site(folder, **variables):
    """A `Site` whose Postgres starts from a copy of an empty database, because initdb waits seconds for the disk."""
    site = Site(folder, **variables)
    subprocess.run(
        ["cp", "-a", _empty_database(), site.settings.home], check=True
    )  # Unlike shutil, it keeps the owner.
    return site


@cache
def _empty_database():
    """The data folder of a new Postgres that does not wait for the disk. Only a power cut could tell the difference."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    site = Site(folder)
    with site.servers.in_use(with_redis=False):
        data = site.settings.home / "postgres"
    with (data / "postgresql.conf").open("a") as settings:
        settings.write("fsync = off\n")
    return data
