"""Connections to Postgres, and the schema's version."""

import logging
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict

from fleet.errors import InputError, UnavailableError
from fleet.settings import masked

if TYPE_CHECKING:
    from sqlalchemy import Connection, Engine

log = logging.getLogger(__name__)

SCHEMA_VERSION = "0003"
"""The newest migration. It is stated here because importing Alembic would slow every command."""

_DEFAULTS = {"connect_timeout": 5, "keepalives_idle": 10, "tcp_user_timeout": 30000, "client_encoding": "utf8"}
_RETRY_S = 0.5


class Database:
    """Transactions go through SQLAlchemy. Lone statements do not: importing it would double the time of `status`."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._patient = 0
        try:
            self._settings: dict[str, Any] = _DEFAULTS | conninfo_to_dict(
                re.sub(r"^postgresql\+\w+", "postgresql", url)
            )
        except psycopg.Error:
            raise InputError(
                "TOKENMILL_DATABASE_URL must look like postgresql://USER:PASSWORD@HOST/DATABASE."
            ) from None
        self._lock = threading.Lock()
        self._single: psycopg.Connection[Any] | None = None
        self._pool: Engine | None = None

    def close(self) -> None:
        if self._single:
            self._single.close()
        if self._pool:
            self._pool.dispose()

    @contextmanager
    def patiently(self) -> Iterator[None]:
        """Within this, `rows` waits for a server that has gone away."""
        self._patient += 1
        try:
            yield
        finally:
            self._patient -= 1

    def rows(self, statement: str, **parameters: object) -> list[Any]:
        """Run one statement that is safe to repeat. Its parameters are written %(name)s."""
        warned = False
        while True:
            try:
                with self._lock:
                    if self._single is None or self._single.closed:
                        self._single = psycopg.connect(autocommit=True, **self._settings)
                    cursor = self._single.execute(statement.encode(), parameters)
                    return cursor.fetchall() if cursor.description else []
            except psycopg.OperationalError as error:
                if not self._patient:
                    raise self._unavailable(error) from error
                if not warned:
                    log.warning("Postgres has gone away. Waiting for it; if it is the local one, `fleet up` starts it.")
                warned = True
                time.sleep(_RETRY_S)

    @contextmanager
    def transaction(self, *, stall_s: int = 0) -> Iterator["Connection"]:
        """If the caller stalls for `stall_s`, the server ends the transaction, so a frozen worker keeps no locks."""
        from sqlalchemy import create_engine, exc

        with self._lock:
            self._pool = self._pool or create_engine(
                "postgresql+psycopg://", connect_args=self._settings, pool_size=3, max_overflow=0, hide_parameters=True
            )
        try:
            with self._pool.begin() as connection:
                if stall_s:
                    connection.exec_driver_sql(f"SET LOCAL idle_in_transaction_session_timeout = {stall_s * 1000}")
                yield connection
        except exc.DBAPIError as error:
            if error.connection_invalidated or isinstance(error, exc.OperationalError):
                raise self._unavailable(error.orig) from error
            raise
        except (exc.TimeoutError, psycopg.OperationalError) as error:
            raise self._unavailable(error) from error

    def schema_version(self) -> str | None:
        if not self.rows("SELECT to_regclass('tokenmill_version')")[0][0]:
            return None
        version: str | None = self.rows("SELECT max(version_num) FROM tokenmill_version")[0][0]
        if version and version > SCHEMA_VERSION:
            raise UnavailableError("The database belongs to a newer Tokenmill. Upgrade this installation.")
        return version

    def require_current_schema(self) -> None:
        if self.schema_version() != SCHEMA_VERSION:
            raise UnavailableError("The database lacks this version's tables. Run `fleet migrate`.")

    def migrate(self, version: str = SCHEMA_VERSION) -> None:
        from importlib import resources

        from alembic import command
        from alembic.config import Config

        config = Config()
        config.set_main_option("script_location", str(resources.files("migrations")).replace("%", "%%"))
        with self.transaction() as connection:
            lock(connection, "migrate")
            self.schema_version()
            config.attributes["connection"] = connection
            command.upgrade(config, version)

    def admit_remote(self, user: str, password: str) -> None:
        """Give other machines a role that reaches the rows, and nothing else of this machine."""
        with self.transaction() as connection:
            lock(connection, "roles")
            if not self.rows("SELECT FROM pg_roles WHERE rolname = %(user)s", user=user):
                create = sql.SQL("CREATE ROLE {} LOGIN IN ROLE pg_read_all_data, pg_write_all_data")
                connection.exec_driver_sql(create.format(sql.Identifier(user)).as_string())
            alter = sql.SQL("ALTER ROLE {} PASSWORD {}").format(sql.Identifier(user), sql.Literal(password))
            connection.exec_driver_sql(alter.as_string())

    def _unavailable(self, error: object) -> UnavailableError:
        cause = str(error).strip().partition("\n")[0]
        return UnavailableError(
            f"Cannot use Postgres at {masked(self.url)}. Check that it runs, and that the URL is right. ({cause})"
        )


def lock(connection: "Connection", name: str) -> None:
    """Wait for a lock that lasts as long as the transaction."""
    connection.exec_driver_sql("SELECT pg_advisory_xact_lock(hashtext(%s))", (f"tokenmill:{name}",))
