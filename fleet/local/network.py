"""Where the local servers listen for other machines, and with which passwords."""

import json
import secrets
import socket
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from fleet.errors import InputError
from fleet.local.home import Home

REMOTE_USER = "tokenmill_remote"


@dataclass(frozen=True, slots=True)
class Listening:
    """The ports and passwords outlive `fleet down`, so that other machines' variables stay good."""

    address: str | None
    postgres_port: int
    redis_port: int
    postgres_password: str
    redis_password: str

    @classmethod
    def new(cls) -> Self:
        return cls(None, 5432, 6379, secrets.token_hex(24), secrets.token_hex(24))

    def urls(self) -> tuple[str, str]:
        """Of Postgres and Redis."""
        host = socket.gethostname() if self.address == "0.0.0.0" else self.address
        return (
            f"postgresql://{REMOTE_USER}:{self.postgres_password}@{host}:{self.postgres_port}/postgres",
            f"redis://:{self.redis_password}@{host}:{self.redis_port}/0",
        )


def listening_of(home: Home) -> Listening | None:
    kept = _read(home)
    return kept if kept and kept.address else None


def resolve(name: str) -> str:
    try:
        return socket.gethostbyname(name)
    except (OSError, UnicodeError):
        raise InputError(f"--listen takes an IPv4 address of this machine, without a port; got {name!r}.") from None


def start_listening(home: Home, address: str) -> None:
    """For the servers' next start. Each keeps its port if that is free."""
    kept = _read(home) or Listening.new()
    with _bound(address, kept.postgres_port) as postgres, _bound(address, kept.redis_port) as redis:
        ports = postgres.getsockname()[1], redis.getsockname()[1]
    _write(home, replace(kept, address=address, postgres_port=ports[0], redis_port=ports[1]))


def stop_listening(home: Home) -> None:
    if listening := listening_of(home):
        _write(home, replace(listening, address=None))


def write_secret(path: Path, text: str) -> None:
    draft = path.with_suffix(".new")
    draft.touch(mode=0o600)
    draft.write_text(text)
    draft.replace(path)


def _bound(address: str, port: int) -> socket.socket:
    try:
        return socket.create_server((address, port))
    except OSError as error:
        if port:
            return _bound(address, 0)
        raise InputError(f"Cannot listen on {address}. Give --listen an address of this machine. ({error})") from error


def _read(home: Home) -> Listening | None:
    path = home.path / "network.json"
    return Listening(**json.loads(path.read_text())) if path.exists() else None


def _write(home: Home, listening: Listening) -> None:
    write_secret(home.path / "network.json", json.dumps(asdict(listening)))
