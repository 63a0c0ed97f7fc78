"""`fleet status`, which shows the servers, the workers, the open runs and any problems."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

import typer

from fleet.command_line.terminal import format_table, visible
from fleet.commands.overview import Overview, Table
from fleet.connection import Fleet, connect
from fleet.errors import UnavailableError
from fleet.local.flower import running_flower
from fleet.local.network import network_access
from fleet.local.servers import LocalServers
from fleet.queue.broker import connect_redis
from fleet.settings import Settings, masked

_REFRESH_S = 1

AsJson = Annotated[bool, typer.Option("--json", help="Print the status as one JSON object.")]
Watch = Annotated[bool, typer.Option("--watch", help="Refresh the status every second, until Ctrl-C.")]


def status(as_json: AsJson = False, watch: Watch = False) -> None:
    """Show the servers, the workers, the runs that have jobs to do, and anything that is wrong."""
    settings = Settings.from_environment()
    servers = LocalServers(settings)
    if not settings.external_urls() and not servers.postgres.daemon.pid:
        if as_json:
            print(json.dumps(_report_when_down(servers)))
        else:
            print("The local fleet is down. `fleet up` starts it.")
        return
    with connect(settings, with_redis=False) as fleet:
        render = _as_json if as_json else _as_text
        describe = partial(render, servers, fleet)
        if not watch:
            print(describe())
        elif sys.stdout.isatty() and not as_json:
            _watch_in_place(describe)
        else:
            _watch_by_appending(describe, as_json)


def _watch_in_place(describe: Callable[[], str]) -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False, redirect_stdout=False) as live:
        while True:
            live.update(Text(_status_or_error(describe, as_json=False)), refresh=True)
            time.sleep(_REFRESH_S)


def _watch_by_appending(describe: Callable[[], str], as_json: bool) -> None:
    while True:
        print(_status_or_error(describe, as_json), flush=True)
        time.sleep(_REFRESH_S)


def _status_or_error(describe: Callable[[], str], as_json: bool) -> str:
    """A watch goes on through an outage of Postgres, and shows the error meanwhile."""
    try:
        return describe()
    except UnavailableError as error:
        if as_json:
            return json.dumps({"up": False, "problems": [str(error)]})
        return visible(str(error))


def _as_text(servers: LocalServers, fleet: Fleet) -> str:
    overview = Overview.read(fleet.db)
    problems = [visible(f"! {problem}") for problem in _problems(fleet, overview)]
    # The problems stand above the workers, which may fill more than a screen.
    sections = [format_table(_server_table(servers, fleet))]
    if problems:
        sections.append("\n".join(problems))
    sections.append(format_table(overview.run_table()))
    sections.append(format_table(overview.worker_table()))
    return "\n\n".join(sections)


def _server_table(servers: LocalServers, fleet: Fleet) -> Table:
    table: Table = [("Postgres", masked(fleet.db.url)), ("Redis", masked(fleet.redis_url))]
    flower = running_flower(servers.home)
    if flower:
        table.append(("Flower", f"{flower.url}  user {flower.user}  password {flower.password}"))
    access = network_access(servers.home)
    if fleet.home and access:
        table.append(("Network", f"{access.address}; `fleet env` prints what another machine needs to join"))
    return table


def _as_json(servers: LocalServers, fleet: Fleet) -> str:
    overview = Overview.read(fleet.db)
    local_redis_is_down = fleet.home is not None and not servers.redis.daemon.pid
    report = {
        "up": not local_redis_is_down,
        "redis_url": masked(fleet.redis_url),
        "database_url": masked(fleet.db.url),
        "flower": _flower_report(servers),
        "workers": [asdict(worker) for worker in overview.workers],
        "runs": [progress.as_dict() for progress in overview.runs],
        "problems": _problems(fleet, overview),
    }
    return json.dumps(report)


def _report_when_down(servers: LocalServers) -> dict[str, Any]:
    return {
        "up": False,
        "redis_url": masked(servers.redis.url),
        "database_url": masked(servers.postgres.url),
        "flower": _flower_report(servers),
        "workers": [],
        "runs": [],
        "problems": [],
    }


def _flower_report(servers: LocalServers) -> dict[str, Any]:
    flower = running_flower(servers.home)
    if not flower:
        return {"url": None}
    return asdict(flower)


def _problems(fleet: Fleet, overview: Overview) -> list[str]:
    problems = []
    try:
        connect_redis(fleet.redis_url).close()
    except UnavailableError as error:
        problems.append(str(error))
    problems.extend(overview.problems())
    return problems
