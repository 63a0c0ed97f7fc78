"""The `fleet` command."""

import json
import os
import time
from dataclasses import asdict
from typing import Annotated

import typer

from fleet.connection import Fleet, connect
from fleet.errors import InputError
from fleet.local.daemon import Daemon, own_command, stop_all
from fleet.local.flower import running_flower, serve_flower
from fleet.local.home import Home
from fleet.local.servers import LocalServers
from fleet.local.workers import LocalWorkers, ending_of, kept_workers
from fleet.settings import Settings, masked, model_name
from fleet.store.workers import live_workers
from fleet.terminal import new_app, print_table, run_app, say

app = new_app("Start, stop and inspect the servers and workers.")


@app.command()
def up(
    model: Annotated[str | None, typer.Option("--model", "-m", help="Also start a worker per device.")] = None,
) -> None:
    """Start the local Postgres, Redis and Flower in the background. With the URLs set, start only workers."""
    settings = Settings.from_environment()
    home = Home(settings.home)
    with connect(settings) as fleet:
        if not (fleet.home or model):
            raise InputError("The URLs are set, so there are no servers to start. For workers, add -m MODEL.")
        if model:
            _start_workers(fleet, home, model_name(model))
        if fleet.home:
            LocalServers(settings).keep_up(True)
            flower = Daemon(home, "flower")
            with home.control():
                if not (flower.pid or running_flower(home)):
                    flower.start(own_command("fleet", "flower"))
            flower.wait_until(lambda: running_flower(home))
    status()


def _start_workers(fleet: Fleet, home: Home, model: str) -> None:
    say(f"Starting a worker for each device, with {model}.")
    workers = LocalWorkers(home, model)
    try:
        workers.start()
        while {d.pid for d in workers.daemons} - {w.pid for w in live_workers(fleet.db) if w.ready}:
            for daemon in workers.daemons:
                if not daemon.pid:
                    raise ending_of(daemon)
            time.sleep(0.2)
    except BaseException:
        workers.stop()
        raise


@app.command()
def down() -> None:
    """Stop what `fleet up` started. Workers save their unfinished jobs, and the data stays."""
    servers = LocalServers(Settings.from_environment())
    servers.keep_up(False)
    stop_all([*kept_workers(servers.home), Daemon(servers.home, "flower")])
    servers.stop_if_unused()
    say("Another command is using the servers; they stop when it ends." if servers.running else "Stopped.")


@app.command()
def status(as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False) -> None:
    """Show the servers, Flower and the live workers."""
    settings = Settings.from_environment()
    local = LocalServers(settings)
    external = settings.external_urls()
    database_url, redis_url = external or (local.postgres.url, local.redis.url)
    workers = []
    if is_up := bool(external or (local.postgres.daemon.pid and local.redis.daemon.pid)):
        with connect(settings) as fleet:
            workers = live_workers(fleet.db)
    flower = running_flower(local.home)
    if as_json:
        report = {
            "up": is_up,
            "redis_url": masked(redis_url),
            "database_url": masked(database_url),
            "flower": asdict(flower) if flower else {"url": None},
            "workers": [{**asdict(worker), "metrics_url": None} for worker in workers],
        }
        print(json.dumps(report))
    elif not is_up:
        print("The local fleet is down. `fleet up` starts it.")
    else:
        print_table(
            [
                ("Postgres", masked(database_url)),
                ("Redis", masked(redis_url)),
                ("Flower", f"{flower.url}  user {flower.user}  password {flower.password}" if flower else "-"),
                *[
                    ("Worker", f"{w.name}  {w.model}  {f'ready on {w.device}' if w.ready else 'loading'}")
                    for w in workers
                ],
                *([] if workers else [("Workers", "none; `fleet up -m MODEL` starts them")]),
            ]
        )


@app.command()
def logs(
    name: Annotated[str, typer.Argument(help="postgres, redis, flower or worker; all by default.")] = "",
    lines: Annotated[int, typer.Option("--lines", "-n", min=0, help="Lines of each log.")] = 30,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new lines.")] = False,
) -> None:
    """Print the end of the background processes' logs."""
    folder = Home(Settings.from_environment().home).logs
    paths = [str(path) for path in sorted(folder.glob("*.log")) if name in path.stem]
    if not paths:
        raise InputError(f"{folder} has no log{f' for {name!r}' if name else 's'}. `fleet up` starts the processes.")
    os.execvp("tail", ["tail", "-n", str(lines), *(["-F"] if follow else []), *paths])


@app.command()
def migrate() -> None:
    """Create the tables, or bring them up to this version."""
    with connect(Settings.from_environment(), with_redis=False, migrate=True):
        say("The database is up to date.")


@app.command()
def flower(
    address: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="5555, or any free port.")] = None,
) -> None:
    """Run Flower in the foreground."""
    settings = Settings.from_environment()
    with connect(settings) as fleet:
        serve_flower(Home(settings.home), fleet.redis_url, address, port, settings.flower_password)


def main() -> None:
    run_app(app, "fleet")
