"""Looks after the local Postgres while a process uses it: warns of a full disk, and restarts a server that has died."""

import logging
import threading
from collections.abc import Callable
from typing import Self

from fleet.errors import UnavailableError
from fleet.local.home import Home
from fleet.local.postgres import LocalPostgres

log = logging.getLogger(__name__)

_INTERVAL_S = 2


class PostgresKeeper:
    """A context manager that checks on Postgres from a thread. Every user of a home has one, so none is special.

    Postgres exits if it cannot write its write-ahead log, and nothing else would start it again once there is room.
    `start_postgres` must do nothing if the server is running.
    """

    def __init__(self, home: Home, postgres: LocalPostgres, start_postgres: Callable[[], None]) -> None:
        self._home = home
        self._postgres = postgres
        self._start_postgres = start_postgres
        self._last_warning: str | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="postgres keeper", daemon=True)

    def __enter__(self) -> Self:
        self._check()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        # The garbage collector can close a forgotten client on any thread, including this object's own.
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        while not self._stopping.wait(_INTERVAL_S):
            self._check()

    def _check(self) -> None:
        full_disk = self._home.describe_full_disk()
        if full_disk:
            self._warn_once(full_disk)
            return
        try:
            self._restart_if_dead()
        except (UnavailableError, OSError) as error:
            self._warn_once("The local Postgres has died, and cannot be started again yet.", error)
        else:
            self._last_warning = None

    def _restart_if_dead(self) -> None:
        if not self._postgres.has_died:
            return
        with self._home.control():
            if self._postgres.has_died:  # Another process may have been quicker.
                self._start_postgres()
                log.warning("The local Postgres had died, and is running again.")

    def _warn_once(self, warning: str, cause: Exception | None = None) -> None:
        if warning != self._last_warning:
            log.warning("%s", f"{warning} {cause}" if cause else warning)
        self._last_warning = warning
