"""A fleet in a home of its own, driven through the commands."""

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import psutil
import psycopg
from redis import Redis

from fleet.local.daemon import own_command
from fleet.local.servers import LocalServers
from fleet.settings import Settings

T = TypeVar("T")


def until(condition: Callable[[], T], seconds: float = 120) -> T:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("the condition never held")
        time.sleep(0.02)
    return value


class Sandbox:
    def __init__(self, folder: Path, **variables: str) -> None:
        self.folder = folder
        own = {"HOME": str(folder / "home"), "DEVICE": "cpu", "DATABASE_URL": "", "REDIS_URL": ""} | variables
        self.env = os.environ | {f"TOKENMILL_{name}": value for name, value in own.items()}
        self.settings = Settings(home=folder / "home", cache=Settings.from_environment().cache)
        self.servers = LocalServers(self.settings)
        self._children: list[subprocess.Popen[str]] = []

    def argv(self, program: str) -> list[str]:
        return own_command(program)

    def start(self, program: str, *arguments: object, **options: Any) -> subprocess.Popen[str]:
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        command = [*self.argv(program), *map(str, arguments)]
        self._children.append(subprocess.Popen(command, cwd=self.folder, env=self.env, encoding="utf-8", **options))
        return self._children[-1]

    def start_logged(self, program: str, *arguments: object) -> subprocess.Popen[str]:
        with (self.folder / "children.log").open("a") as log:
            return self.start(program, *arguments, stdout=log, stderr=log)

    def run(self, program: str, *arguments: object, expect: int = 0) -> subprocess.CompletedProcess[str]:
        child = self.start(program, *arguments)
        out, err = child.communicate()
        if child.returncode != expect or "Traceback" in err:
            raise RuntimeError(f"{program} {arguments} ended with status {child.returncode}: {err}")
        return subprocess.CompletedProcess(child.args, child.returncode, out, err)

    def write(self, rows: Iterable[dict[str, Any]], name: str = "in.jsonl") -> str:
        with (self.folder / name).open("w") as file:
            file.writelines(f"{json.dumps(row)}\n" for row in rows)
        return name

    def enqueue(self, rows: Iterable[dict[str, Any]], *flags: object) -> str:
        return self.run("producer", "enqueue", self.write(rows), *flags).stdout.strip()

    def export(self, run: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.run("producer", "export", run, "-o", "-").stdout.splitlines()]

    def status(self, run: str) -> Any:
        return json.loads(self.run("producer", "status", run, "--json").stdout)

    def sql(self, query: str, *parameters: object) -> list[Any]:
        with psycopg.connect(self.servers.postgres.url) as connection:
            cursor = connection.execute(query.encode(), parameters)
            return cursor.fetchall() if cursor.description else []

    def redis(self) -> Redis:
        return Redis.from_url(self.servers.redis.url)

    def processes(self) -> list[psutil.Process]:
        """Whatever runs on this home's behalf. Postgres and Redis overwrite their environment."""
        found = []
        for process in psutil.process_iter(["environ", "cwd", "status"]):
            home = (process.info["environ"] or {}).get("TOKENMILL_HOME")
            inside = (process.info["cwd"] or "").startswith((str(self.settings.home), str(self.servers.home.sockets)))
            if (inside or home == self.env["TOKENMILL_HOME"]) and process.info["status"] != psutil.STATUS_ZOMBIE:
                found.append(process)
        return found

    def kill_children(self) -> None:
        for child in self._children:
            if child.returncode is None:
                child.kill()
                child.communicate()

    def close(self) -> None:
        self.kill_children()
        if self.processes():
            self.run("fleet", "down")


@contextmanager
def sandbox(**variables: str) -> Iterator[Sandbox]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    with tempfile.TemporaryDirectory() as folder:
        box = Sandbox(Path(folder), **variables)
        try:
            yield box
        finally:
            box.close()
