"""Connections to Postgres, which any number of threads may share."""

import logging
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import RowFactory, class_row, tuple_row

from fleet.errors import InputError, UnavailableError
from fleet.settings import masked

if TYPE_CHECKING:
    from sqlalchemy import Connection, Engine

log = logging.getLogger(__name__)

T = TypeVar("T")

POOL_SIZE = 3
"""The most transactions that one `Database` has open. It is small because every worker of a fleet has as many."""

_CONNECTION_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "tcp_user_timeout": 30000,
    "client_encoding": "utf8",
}
_RECONNECT_INTERVAL_S = 0.5
_CLOSE_TIMEOUT_S = 5


@dataclass(slots=True)
class _PatientBlocks:
    """How many `Database.patiently` blocks one thread is inside."""

    depth: int = 0


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.patient_blocks = _PatientBlocks()


class Database:
    """One Postgres database. It connects when it is first used.

    Transactions go through SQLAlchemy and its pool. Single statements go through one psycopg connection of their own,
    because importing SQLAlchemy would double the time of `producer status`. Threads take turns at both.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self._connection_settings = _parse_url(url)
        self._thread = _ThreadState()
        self._closed = False
        self._connection: psycopg.Connection[Any] | None = None
        self._connection_lock = threading.Lock()
        self._pool: Engine | None = None
        self._pool_lock = threading.Lock()

    def close(self) -> None:
        """Close the connections. Threads that are waiting for the server to come back get an error."""
        self._closed = True
        # A connection must not be closed under another thread's statement. If that hangs, the connection stays open.
        if self._connection_lock.acquire(timeout=_CLOSE_TIMEOUT_S):
            try:
                if self._connection:
                    self._connection.close()
            finally:
                self._connection_lock.release()
        if self._pool:
            self._pool.dispose()

    @contextmanager
    def patiently(self) -> Iterator[None]:
        """Within this block, the calling thread's single statements wait for a server that has gone away."""
        # The count is looked up once, because another thread may close a generator that is inside the block.
        blocks = self._thread.patient_blocks
        blocks.depth += 1
        try:
            yield
        finally:
            blocks.depth -= 1

    def rows(self, statement: str, **parameters: object) -> list[Any]:
        """Run one statement that is safe to repeat, and return its rows as tuples. Parameters are written %(name)s."""
        return self._execute(statement, parameters, tuple_row)

    def rows_as(self, row_class: type[T], statement: str, **parameters: object) -> list[T]:
        """Like `rows`, but each row becomes an object, whose fields are named as the columns are."""
        return self._execute(statement, parameters, class_row(row_class))

    def column(self, statement: str, **parameters: object) -> list[Any]:
        """Like `rows`, for a statement with one column. It returns that column's values."""
        return [value for (value,) in self.rows(statement, **parameters)]

    @contextmanager
    def transaction(self, *, stall_s: int = 0) -> Iterator["Connection"]:
        """A transaction, which commits if the block ends without an error.

        If the caller stalls for `stall_s` seconds, the server ends the transaction, so a frozen worker keeps no locks.
        """
        from sqlalchemy import exc

        try:
            with self._get_pool().begin() as connection:
                if stall_s:
                    connection.exec_driver_sql(f"SET LOCAL idle_in_transaction_session_timeout = {stall_s * 1000}")
                yield connection
        except exc.DBAPIError as error:
            if error.connection_invalidated or isinstance(error, exc.OperationalError):
                raise self._unavailable(error.orig) from error
            raise
        except psycopg.OperationalError as error:
            raise self._unavailable(error) from error

    def _execute(self, statement: str, parameters: Mapping[str, object], row_factory: RowFactory[T]) -> list[T]:
        has_warned = False
        while True:
            try:
                return self._execute_once(statement, parameters, row_factory)
            except psycopg.OperationalError as error:
                if self._closed or not self._thread.patient_blocks.depth:
                    raise self._unavailable(error) from error
            if not has_warned:
                log.warning(
                    "Postgres has gone away, and this waits until it is back."
                    " If it is the local one, `fleet up` starts it again."
                )
                has_warned = True
            time.sleep(_RECONNECT_INTERVAL_S)

    def _execute_once(self, statement: str, parameters: Mapping[str, object], row_factory: RowFactory[T]) -> list[T]:
        with self._connection_lock:
            if self._connection is None or self._connection.closed:
                self._connection = psycopg.connect(autocommit=True, **self._connection_settings)
            cursor = self._connection.cursor(row_factory=row_factory)
            cursor.execute(statement.encode(), parameters)
            if not cursor.description:
                return []
            return cursor.fetchall()

    def _get_pool(self) -> "Engine":
        from sqlalchemy import create_engine

        with self._pool_lock:
            if self._pool is None:
                # Storing a large run holds a connection for minutes, so the wait for a free one has no time limit.
                self._pool = create_engine(
                    "postgresql+psycopg://",
                    connect_args=self._connection_settings,
                    pool_size=POOL_SIZE,
                    max_overflow=0,
                    pool_timeout=None,
                    hide_parameters=True,
                )
            return self._pool

    def _unavailable(self, error: object) -> UnavailableError:
        first_line, _, _ = str(error).strip().partition("\n")
        return UnavailableError(
            f"Cannot use Postgres at {masked(self.url)}. Check that it is running, and that the URL is right."
            f" ({first_line})",
            code="database_unavailable",
        )


def lock(connection: "Connection", name: str) -> None:
    """Wait for the advisory lock with this name, and hold it until the transaction ends."""
    connection.exec_driver_sql("SELECT pg_advisory_xact_lock(hashtext(%s))", (f"tokenmill:{name}",))


def _parse_url(url: str) -> dict[str, Any]:
    """The keywords for `psycopg.connect`. A URL in SQLAlchemy's style, which names a driver, is accepted too."""
    without_driver = re.sub(r"^postgresql\+\w+", "postgresql", url)
    try:
        return _CONNECTION_DEFAULTS | conninfo_to_dict(without_driver)
    except psycopg.Error:
        message = "TOKENMILL_DATABASE_URL is not valid. It must look like postgresql://USER:PASSWORD@HOST/DATABASE."
        raise InputError(message, code="invalid_setting") from None
