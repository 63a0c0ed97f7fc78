"""Flower, behind a password."""

import json
import logging
import secrets
from contextlib import suppress
from dataclasses import asdict, dataclass

from fleet.errors import InputError, UnavailableError
from fleet.local.home import Home
from fleet.local.locks import hold, is_held
from fleet.store.database import Database

log = logging.getLogger(__name__)

_USER = "tokenmill"
_USUAL_PORT = 5555
_MOST_TASKS = 10_000  # Flower keeps about 5 KB for each.


@dataclass(frozen=True, slots=True)
class FlowerLogin:
    url: str
    user: str
    password: str


def running_flower(home: Home) -> FlowerLogin | None:
    path = home.path / "flower.json"
    if path.exists() and is_held(path) and (text := path.read_text()):
        return FlowerLogin(**json.loads(text))
    return None


def serve_flower(
    home: Home, db: Database, redis_url: str, address: str, port: int | None, password: str | None
) -> None:
    """With no `port`, take the usual one, or any if that is in use."""
    from flower.app import Flower
    from flower.options import options
    from flower.urls import settings

    from fleet.local.flower_upkeep import keep_current
    from fleet.queue.celery_queue import celery_app

    if other := running_flower(home):
        raise InputError(f"Flower already runs at {other.url}. `fleet status` shows its password.")
    password = password or _kept_password(home)
    options.address, options.max_tasks, options.basic_auth = address, _MOST_TASKS, [f"{_USER}:{password}"]
    options.tasks_columns = "uuid,state,args,result,received,runtime,worker"
    flower = Flower(capp=celery_app(redis_url), options=options, **settings)
    for options.port in (_USUAL_PORT, 0) if port is None else (port,):
        with suppress(OSError):
            url = f"http://{address}:{flower.start_http_server()}"
            break
    else:
        raise UnavailableError(f"Flower cannot listen on {address}:{options.port}. Choose another --port.")
    path = home.path / "flower.json"
    path.touch(mode=0o600)
    with hold(path) as file:
        file.truncate(0)
        file.write(json.dumps(asdict(FlowerLogin(url, _USER, password))).encode())
        file.flush()
        log.info("Flower is at %s, for the user %s. `fleet status` shows the password.", url, _USER)
        try:
            keep_current(flower, db)
            flower.start()
        finally:
            file.truncate(0)
            flower.stop()


def _kept_password(home: Home) -> str:
    path = home.path / "flower-password"
    path.touch(mode=0o600)
    if not path.read_text():
        path.write_text(secrets.token_urlsafe(16))
    return path.read_text()
