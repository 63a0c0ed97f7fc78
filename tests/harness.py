"""The installed commands, run as a user would against a home of the test's own."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import psycopg
import redis

from fleet.local.servers import LocalServers
from fleet.settings import Settings

ROOT = Path(__file__).parent.parent
_OWN = ("TOKENMILL_", "NUMBA_", "TRITON_")


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


class Site:
    def __init__(self, folder, programs=Path(sys.executable).parent, **variables):
        self.folder, self.programs = folder, programs
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_OWN)}
        own = {"HOME": str(folder / "home"), "DEVICE": "cpu", "THREADS": "1"} | variables
        self.env = inherited | {f"TOKENMILL_{name}": value for name, value in own.items()}
        self.settings = Settings(home=folder / "home", cache=Settings.from_environment().cache)
        self.servers = LocalServers(self.settings)
        self._children = []

    def start(self, program, *arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        command = [self.programs / program, *map(str, arguments)]
        child = subprocess.Popen(command, cwd=self.folder, env=self.env, encoding="utf-8", **options)
        self._children.append(child)
        return child

    def run(self, program, *arguments, expect=0):
        child = self.start(program, *arguments)
        out, err = child.communicate(timeout=240)
        assert child.returncode == expect, err
        assert "Traceback" not in err, err
        return subprocess.CompletedProcess(child.args, child.returncode, out, err)

    def write(self, rows, name="in.jsonl"):
        (self.folder / name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return name

    def enqueue(self, rows, *flags):
        return self.run("producer", "enqueue", self.write(rows), *flags).stdout.strip()

    def export(self, run):
        return [json.loads(line) for line in self.run("producer", "export", run, "-o", "-").stdout.splitlines()]

    def read(self, name):
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]

    def sql(self, query, *parameters):
        with psycopg.connect(self.servers.postgres.url) as connection:
            cursor = connection.execute(query, parameters)
            return cursor.fetchall() if cursor.description else None

    def redis(self):
        return redis.Redis.from_url(self.servers.redis.url)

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

    def processes(self):
        """Whatever runs on this home's behalf. Postgres and Redis overwrite their environment."""
        found = []
        for process in psutil.process_iter(["environ", "cwd", "status"]):
            home = (process.info["environ"] or {}).get("TOKENMILL_HOME")
            inside = (process.info["cwd"] or "").startswith((str(self.settings.home), str(self.servers.home.sockets)))
            if (inside or home == self.env["TOKENMILL_HOME"]) and process.info["status"] != psutil.STATUS_ZOMBIE:
                found.append(process)
        return found

    def close(self):
        for child in self._children:
            if child.returncode is None:
                child.kill()
                child.communicate()
        if self.processes():
            self.run("fleet", "down")


def joined(events):
    """Each choice's text, as a reader that follows the protocol rebuilds it."""
    texts = {}
    for event in events:
        if event["type"] == "delta":
            key = event["custom_id"], event["index"]
            assert event["offset"] <= len(texts.get(key, "")), "a gap"
            texts[key] = texts.get(key, "")[: event["offset"]] + event["text"]
    return texts


def stored(rows):
    return {(row["custom_id"], c["index"]): c["text"] for row in rows for c in row["choices"] if c["text"]}
