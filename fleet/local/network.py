"""Opening the local servers to other machines: the address, ports and passwords of `fleet up --listen`."""

import json
import secrets
import socket
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from fleet.errors import InputError
from fleet.local.home import Home
from fleet.settings import ServerUrls

REMOTE_USER = "tokenmill_remote"
"""The Postgres role with which other machines connect."""

USUAL_POSTGRES_PORT = 5432
_USUAL_REDIS_PORT = 6379
_ANY_FREE_PORT = 0
_PASSWORD_BYTES = 24


@dataclass(frozen=True, slots=True)
class NetworkAccess:
    """How other machines reach the local servers.

    The ports and passwords are kept after `fleet down`, so that the other machines' variables stay valid.
    """

    address: str | None
    """None while the servers are closed to other machines."""
    postgres_port: int
    redis_port: int
    postgres_password: str
    redis_password: str

    @classmethod
    def with_new_passwords(cls) -> Self:
        return cls(
            address=None,
            postgres_port=USUAL_POSTGRES_PORT,
            redis_port=_USUAL_REDIS_PORT,
            postgres_password=secrets.token_hex(_PASSWORD_BYTES),
            redis_password=secrets.token_hex(_PASSWORD_BYTES),
        )

    def urls(self) -> ServerUrls:
        host = socket.gethostname() if self.address == "0.0.0.0" else self.address
        return ServerUrls(
            database=f"postgresql://{REMOTE_USER}:{self.postgres_password}@{host}:{self.postgres_port}/postgres",
            redis=f"redis://:{self.redis_password}@{host}:{self.redis_port}/0",
        )


def network_access(home: Home) -> NetworkAccess | None:
    """How other machines reach the home's servers, or None if those are closed to them."""
    access = _load(home)
    if access and access.address:
        return access
    return None


def resolve_address(name: str) -> str:
    """The IPv4 address for the value of --listen."""
    try:
        return socket.gethostbyname(name)
    except (OSError, UnicodeError):
        message = f"--listen must be an IPv4 address of this machine, without a port, but it is {name!r}."
        raise InputError(message, code="invalid_setting") from None


def enable_network_access(home: Home, address: str) -> None:
    """Make the servers listen on this address from their next start. Each keeps its earlier port if that is free."""
    access = _load(home) or NetworkAccess.with_new_passwords()
    # Both sockets are open at once, so that the servers cannot be given the same free port.
    with _bind(address, access.postgres_port) as postgres, _bind(address, access.redis_port) as redis:
        _, postgres_port = postgres.getsockname()
        _, redis_port = redis.getsockname()
    _save(home, replace(access, address=address, postgres_port=postgres_port, redis_port=redis_port))


def disable_network_access(home: Home) -> None:
    """Make the servers listen only on their Unix sockets from their next start."""
    access = network_access(home)
    if access:
        _save(home, replace(access, address=None))


def write_secret(path: Path, text: str) -> None:
    """Write a file that only this user can read, and that no reader ever sees half written."""
    draft = path.with_suffix(".new")
    draft.touch(mode=0o600)
    draft.write_text(text)
    draft.replace(path)


def _bind(address: str, port: int) -> socket.socket:
    """A socket on this port, or on any free one if that is taken."""
    try:
        return socket.create_server((address, port))
    except OSError as error:
        if port != _ANY_FREE_PORT:
            return _bind(address, _ANY_FREE_PORT)
        message = f"Cannot listen on {address}. Give --listen an address of this machine. ({error})"
        raise InputError(message, code="cannot_listen") from error


def _access_file(home: Home) -> Path:
    return home.path / "network.json"


def _load(home: Home) -> NetworkAccess | None:
    path = _access_file(home)
    if not path.exists():
        return None
    return NetworkAccess(**json.loads(path.read_text()))


def _save(home: Home, access: NetworkAccess) -> None:
    write_secret(_access_file(home), json.dumps(asdict(access)))
