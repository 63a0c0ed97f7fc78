"""Connections to Postgres, and the schema's version."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources

import psycopg
from sqlalchemy import Connection, create_engine, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError, InterfaceError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

from fleet.errors import InputError, UnavailableError
from fleet.settings import masked

SCHEMA_VERSION = "0001"
"""The newest migration. It is stated here because importing Alembic would slow every command."""

_CONNECTION_DEFAULTS = {"connect_timeout": "5", "keepalives_idle": "10", "tcp_user_timeout": "30000"}


class Database:
    def __init__(self, url: str) -> None:
        self.url = url
        try:
            parsed = make_url(url)
        except (ArgumentError, ValueError):
            parsed = None
        if parsed is None or not parsed.drivername.startswith("postgres"):
            raise InputError("TOKENMILL_DATABASE_URL must look like postgresql://USER:PASSWORD@HOST/DATABASE.")
        self._engine = create_engine(
            parsed.set(drivername="postgresql+psycopg", query={**_CONNECTION_DEFAULTS, **parsed.query}),
            client_encoding="utf8",
            pool_size=4,
            max_overflow=0,
            hide_parameters=True,
        )

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except (OperationalError, InterfaceError, PoolTimeoutError, psycopg.OperationalError) as error:
            cause = str(error.orig if isinstance(error, DBAPIError) else error).strip().splitlines()[0]
            raise UnavailableError(
                f"Cannot use Postgres at {masked(self.url)}. Check that it runs, and that the URL is right. ({cause})"
            ) from error

    def schema_version(self) -> str | None:
        with self.transaction() as connection:
            return _version(connection)

    def require_current_schema(self) -> None:
        if self.schema_version() != SCHEMA_VERSION:
            raise UnavailableError("The database lacks this version's tables. Run `fleet migrate`.")

    def migrate(self) -> None:
        from alembic import command
        from alembic.config import Config

        config = Config()
        config.set_main_option("script_location", str(resources.files("migrations")).replace("%", "%%"))
        with self.transaction() as connection:
            lock(connection, "migrate")
            _version(connection)
            config.attributes["connection"] = connection
            command.upgrade(config, "head")


def lock(connection: Connection, name: str) -> None:
    """Wait for a lock that lasts as long as the transaction."""
    connection.execute(text("SELECT pg_advisory_xact_lock(hashtext(:name))"), {"name": f"tokenmill:{name}"})


def _version(connection: Connection) -> str | None:
    if not connection.scalar(text("SELECT to_regclass('tokenmill_version')")):
        return None
    version: str | None = connection.scalar(text("SELECT version_num FROM tokenmill_version"))
    if version and version > SCHEMA_VERSION:
        raise UnavailableError("The database belongs to a newer Tokenmill. Upgrade this installation.")
    return version
