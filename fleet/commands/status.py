"""`fleet status`."""

import json
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer

from fleet.command_line.terminal import format_table, visible
from fleet.commands.overview import Overview
from fleet.connection import Fleet, connect
from fleet.errors import UnavailableError
from fleet.local.flower import running_flower
from fleet.local.network import listening_of
from fleet.local.servers import LocalServers
from fleet.queue.broker import connect_redis
from fleet.settings import Settings, masked

_REFRESH_S = 1


def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date, until Ctrl-C.")] = False,
) -> None:
    """Show the servers, the workers, the open runs, and what is wrong."""
    settings = Settings.from_environment()
    local = LocalServers(settings)
    if not (settings.external_urls() or local.postgres.daemon.pid):
        print(_as_json(local, None) if as_json else "The local fleet is down. `fleet up` starts it.")
        return
    with connect(settings, with_redis=False) as fleet:
        describe = partial(_as_json if as_json else _as_text, local, fleet)
        if watch:
            _watch(describe, as_json)
        else:
            print(describe())


def _watch(describe: Callable[[], str], as_json: bool) -> None:
    from rich.live import Live
    from rich.text import Text

    def frame() -> str:
        try:
            return describe()
        except UnavailableError as error:
            return json.dumps({"up": False, "problems": [str(error)]}) if as_json else visible(str(error))

    in_place = sys.stdout.isatty() and not as_json
    with Live(auto_refresh=False, redirect_stdout=False) if in_place else nullcontext() as live:
        while True:
            if live:
                live.update(Text(frame()), refresh=True)
            else:
                print(frame(), flush=True)
            time.sleep(_REFRESH_S)


def _problems(fleet: Fleet, overview: Overview) -> list[str]:
    try:
        connect_redis(fleet.redis_url).close()
    except UnavailableError as error:
        return [str(error), *overview.problems()]
    return list(overview.problems())


def _as_json(local: LocalServers, fleet: Fleet | None) -> str:
    overview, flower = Overview.read(fleet.db) if fleet else Overview([], [], set()), running_flower(local.home)
    report = {
        "up": bool(fleet and (not fleet.home or local.redis.daemon.pid)),
        "redis_url": masked(fleet.redis_url if fleet else local.redis.url),
        "database_url": masked(fleet.db.url if fleet else local.postgres.url),
        "flower": asdict(flower) if flower else {"url": None},
        "workers": [asdict(worker) for worker in overview.workers],
        "runs": [each.as_dict() for each in overview.runs],
        "problems": _problems(fleet, overview) if fleet else [],
    }
    return json.dumps(report)


def _as_text(local: LocalServers, fleet: Fleet) -> str:
    """What is wrong stands above the workers, who may fill more than a screen."""
    overview, flower = Overview.read(fleet.db), running_flower(local.home)
    servers: list[tuple[object, ...]] = [("Postgres", masked(fleet.db.url)), ("Redis", masked(fleet.redis_url))]
    if flower:
        servers.append(("Flower", f"{flower.url}  user {flower.user}  password {flower.password}"))
    if fleet.home and (listening := listening_of(local.home)):
        servers.append(("Network", f"{listening.address}; `fleet env` tells another machine how to join"))
    problems = "\n".join(visible(f"! {problem}") for problem in _problems(fleet, overview))
    parts = (format_table(servers), problems, format_table(overview.run_table()), format_table(overview.worker_table()))
    return "\n\n".join(filter(None, parts))
