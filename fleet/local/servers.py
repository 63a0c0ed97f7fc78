"""Starting and stopping the local Postgres and Redis.

They run while any command or `Client` uses them, and from `fleet up` to `fleet down`.
"""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from fleet.errors import InputError
from fleet.local.binaries import server_bin
from fleet.local.home import Home
from fleet.local.keeper import PostgresKeeper
from fleet.local.locks import locked, release, try_hold
from fleet.local.network import (
    NetworkAccess,
    disable_network_access,
    enable_network_access,
    network_access,
    resolve_address,
)
from fleet.local.postgres import LocalPostgres
from fleet.local.redis import LocalRedis
from fleet.settings import Settings


class LocalServers:
    """The Postgres and the Redis of one home, which any number of threads and processes may use at once.

    Each of them holds a shared lock on one file while it uses the servers. Whoever leaves, and then finds that lock
    free, was the last and stops them.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.home = Home(settings.home)
        self.postgres = LocalPostgres(self.home)
        self.redis = LocalRedis(self.home)
        self._users_lock = self.home.path / "users.lock"
        self._keep_up_marker = self.home.path / "up"

    @property
    def running(self) -> bool:
        """Whether either server is running."""
        return bool(self.postgres.daemon.pid or self.redis.daemon.pid)

    @contextmanager
    def in_use(self, with_redis: bool) -> Iterator[None]:
        """Start Postgres, and Redis if it is wanted, and keep them running at least until the block ends."""
        try:
            with ExitStack() as stack:
                with self.home.naming_full_disk():
                    stack.enter_context(locked(self._users_lock, shared=True))
                with self.home.control():
                    self._start(with_redis)
                stack.enter_context(PostgresKeeper(self.home, self.postgres, partial(self._start, with_redis=False)))
                yield
        finally:
            self.stop_if_unused()

    def listen(self, name: str) -> NetworkAccess:
        """Start the servers so that other machines can reach them at this address, and keep them up."""
        address = resolve_address(name)
        try:
            with self.home.control():
                if not self.running:
                    enable_network_access(self.home, address)
                    self._start(with_redis=True)
                access = network_access(self.home)
                if not access or access.address != address:
                    message = f"The servers are running already, and do not listen on {name}. Run `fleet down` first."
                    raise InputError(message, code="servers_already_running")
                self.keep_up(True)
        finally:
            self.stop_if_unused()
        return access

    def keep_up(self, wanted: bool) -> None:
        """Say whether the servers go on running when nothing uses them."""
        if wanted:
            with self.home.naming_full_disk():
                self._keep_up_marker.touch()
        else:
            self._keep_up_marker.unlink(missing_ok=True)

    def stop_if_unused(self) -> None:
        with self.home.control():
            if self._keep_up_marker.exists():
                return
            exclusive_lock = try_hold(self._users_lock)
            if exclusive_lock is None:
                return
            try:
                self._stop()
            finally:
                release(exclusive_lock)

    def _start(self, with_redis: bool) -> None:
        servers: list[LocalPostgres | LocalRedis] = [self.postgres]
        if with_redis:
            servers.append(self.redis)
        self.home.make_sockets_folder()
        for server in servers:
            if not server.daemon.pid:
                server.start(server_bin(self._settings))
        for server in servers:
            server.daemon.wait_until(server.is_ready)

    def _stop(self) -> None:
        self.redis.stop()
        self.postgres.stop()
        shutil.rmtree(self.home.sockets, ignore_errors=True)
        disable_network_access(self.home)
