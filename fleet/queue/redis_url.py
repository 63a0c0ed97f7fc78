"""Reading TOKENMILL_REDIS_URL once, for both redis-py and Celery, which spell its options differently."""

import inspect
import re
import socket
import ssl
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import SplitResult, quote, urlsplit

from redis.connection import SSLConnection, parse_url

from fleet.errors import InputError
from fleet.url_passwords import escape_password
from fleet.wording import join_with_and

SOCKET_TIMEOUT_S = 5

_TIMEOUTS = {"socket_timeout": SOCKET_TIMEOUT_S, "socket_connect_timeout": SOCKET_TIMEOUT_S}

# A machine that has lost power closes no connections, and no timeout applies to one that waits in an event loop.
# With these, the kernel gives it up after 5 s of silence. Only Linux has all of them.
_TCP_OPTIONS = {"TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 1, "TCP_USER_TIMEOUT": 5000}
_KEEPALIVE = {
    "socket_keepalive": True,
    "socket_keepalive_options": {
        getattr(socket, name): value for name, value in _TCP_OPTIONS.items() if hasattr(socket, name)
    },
}

_ADDRESS_PARTS = ("connection_class", "host", "port", "path", "db", "username", "password")
_TRANSPORT_OPTIONS = (
    "client_name",
    "health_check_interval",
    "max_connections",
    "retry_on_timeout",
    "socket_connect_timeout",
    "socket_keepalive",
    "socket_timeout",
)
_CLIENT_OPTIONS = ("protocol",)
"""kombu has no setting for these."""
_TLS_OPTIONS = tuple(name for name in inspect.signature(SSLConnection).parameters if name.startswith("ssl_"))

_DATABASE_PATH = re.compile(r"/*\d*/*")


@dataclass(frozen=True, slots=True, repr=False)
class RedisAddress:
    """Where Redis is, and how to connect to it."""

    scheme: str
    options: dict[str, Any]
    """The keywords for redis-py's `ConnectionPool`."""

    @classmethod
    def parse(cls, url: str) -> Self:
        url = escape_password(url)
        try:
            given: dict[str, Any] = dict(parse_url(url))
            parts = urlsplit(url)
        except ValueError:
            raise _invalid_url() from None
        if "@" in parts.fragment or (parts.scheme != "unix" and not _DATABASE_PATH.fullmatch(parts.path)):
            raise _invalid_url()
        _refuse_unknown_options(given, parts)
        if parts.scheme == "unix":
            given.pop("socket_keepalive", None)  # A Unix socket needs none, and its class takes none.
            return cls(parts.scheme, _TIMEOUTS | given)
        return cls(parts.scheme, _TIMEOUTS | _KEEPALIVE | given)

    @property
    def db(self) -> int:
        return int(self.options.get("db", 0))

    @property
    def kombu_url(self) -> str:
        """The URL without its options, which kombu takes separately."""
        user = quote(self.options.get("username", ""), safe="")
        password = quote(self.options.get("password", ""), safe="")
        credentials = f"{user}:{password}@" if user or password else ""
        if self.scheme == "unix":
            return f"redis+socket://{credentials}{quote(self.options.get('path', ''))}?virtual_host={self.db}"
        host = self.options.get("host", "localhost")
        if ":" in host:
            host = f"[{host}]"
        return f"{self.scheme}://{credentials}{host}:{self.options.get('port', 6379)}/{self.db}"

    @property
    def kombu_transport_options(self) -> dict[str, Any]:
        names = (*_TRANSPORT_OPTIONS, *_KEEPALIVE)
        return {name: value for name, value in self.options.items() if name in names}

    @property
    def kombu_tls_options(self) -> dict[str, Any] | bool:
        """Without these options, kombu checks no certificate."""
        if self.scheme != "rediss":
            return False
        given = {name: value for name, value in self.options.items() if name in _TLS_OPTIONS}
        return {"ssl_cert_reqs": ssl.CERT_REQUIRED} | given


def _refuse_unknown_options(given: dict[str, Any], parts: SplitResult) -> None:
    known: tuple[str, ...] = _ADDRESS_PARTS + _TRANSPORT_OPTIONS + _CLIENT_OPTIONS
    if parts.scheme == "rediss":
        known += _TLS_OPTIONS
    unknown = [name for name in given if name not in known]
    if not unknown:
        return
    # What looks like an option may be the end of a password that has an @ and a ? in it.
    named = "an option" if "@" in parts.query else join_with_and(unknown)
    raise InputError(
        f"TOKENMILL_REDIS_URL sets {named}, which Tokenmill does not support. It supports db, username, password,"
        f" {join_with_and(_TRANSPORT_OPTIONS + _CLIENT_OPTIONS)}, and with rediss:// also redis-py's ssl_ options.",
        code="invalid_setting",
    )


def _invalid_url() -> InputError:
    message = "TOKENMILL_REDIS_URL is not valid. It must look like redis://:PASSWORD@HOST:6379/0."
    return InputError(message, code="invalid_setting")
