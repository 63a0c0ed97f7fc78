"""The `fleet` command."""

import os
import shlex
import time
from typing import Annotated, Any

import typer

from fleet.command_line.engine_flags import EngineFlags, typed_engine_flags
from fleet.command_line.flag_groups import with_flags
from fleet.command_line.terminal import examples, new_app, run_app, say
from fleet.commands.reload import reload
from fleet.commands.status import status
from fleet.connection import Fleet, connect
from fleet.errors import InputError
from fleet.local.daemon import Daemon, own_command, stop_all
from fleet.local.flower import running_flower, serve_flower
from fleet.local.home import Home
from fleet.local.network import REMOTE_USER, listening_of
from fleet.local.servers import LocalServers
from fleet.local.workers import LocalWorkers, ending_of, kept_workers
from fleet.settings import Settings, model_name
from fleet.store.workers import live_workers, worker_name

app = new_app("Start, stop and inspect the servers and workers.")


@app.command(epilog=examples("fleet up -m HuggingFaceTB/SmolLM2-135M-Instruct --quantize int8"))
@with_flags(EngineFlags)
def up(
    flags: EngineFlags,
    context: typer.Context,
    model: Annotated[str | None, typer.Option("--model", "-m", help="Also start a worker per device.")] = None,
    listen: Annotated[str | None, typer.Option(help="Also serve other machines, on this private address.")] = None,
) -> None:
    """Start the local Postgres, Redis and Flower in the background. With the URLs set, start only workers."""
    settings = Settings.from_environment()
    home = Home(settings.home)
    engine_flags = typed_engine_flags(context, flags, model)
    if listen and settings.external_urls():
        raise InputError("The URLs are set, so there are no servers here for --listen. Unset them, or leave it out.")
    listening = LocalServers(settings).listen(listen) if listen else None
    with connect(settings) as fleet:
        if listening:
            fleet.db.admit_remote(REMOTE_USER, listening.postgres_password)
        if not (fleet.home or model):
            raise InputError("The URLs are set, so there are no servers to start. For workers, add -m MODEL.")
        if model:
            _start_workers(fleet, settings, model_name(model), engine_flags)
        if fleet.home:
            LocalServers(settings).keep_up(True)
            flower = Daemon(home, "flower")
            with home.control():
                if not (flower.pid or running_flower(home)):
                    flower.start(own_command("fleet", "flower"))
            flower.wait_until(lambda: running_flower(home))
    status()


def _start_workers(fleet: Fleet, settings: Settings, model: str, engine_flags: dict[str, Any]) -> None:
    say(f"Starting a worker for each device, with {model}.")
    workers = LocalWorkers(settings, model, engine_flags)
    try:
        workers.start()
        workers.warn_of_unused_flags()
        while {worker_name(d.pid or 0) for d in workers.daemons} - _loaded(fleet):
            for daemon in workers.daemons:
                if not daemon.pid:
                    raise ending_of(daemon)
            time.sleep(0.2)
    except BaseException:
        workers.stop()
        raise


def _loaded(fleet: Fleet) -> set[str]:
    return {worker.name for worker in live_workers(fleet.db) if worker.state in ("ready", "unfit")}


@app.command()
def down() -> None:
    """Stop what `fleet up` started. Workers save their unfinished jobs, and the data stays."""
    servers = LocalServers(Settings.from_environment())
    servers.keep_up(False)
    stop_all([*kept_workers(servers.home), Daemon(servers.home, "flower")])
    servers.stop_if_unused()
    say("Another command is using the servers; they stop when it ends." if servers.running else "Stopped.")


app.command()(status)
app.command()(reload)


@app.command()
def env() -> None:
    """Print the variables with which another machine joins this fleet. They hold its passwords."""
    settings = Settings.from_environment()
    listening = listening_of(Home(settings.home))
    if not (urls := settings.external_urls() or (listening and listening.urls())):
        raise InputError("The servers are not open to other machines. `fleet up --listen ADDRESS` opens them.")
    for name, url in zip(("DATABASE", "REDIS"), urls, strict=True):
        print(f"export TOKENMILL_{name}_URL={shlex.quote(url)}")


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
        serve_flower(Home(settings.home), fleet.db, fleet.redis_url, address, port, settings.flower_password)


def main() -> None:
    run_app(app, "fleet")
