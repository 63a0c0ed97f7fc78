"""When the local servers run: while any command uses them, and from `fleet up` to `fleet down`."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from fleet.errors import InputError
from fleet.local.binaries import server_bin
from fleet.local.home import Home
from fleet.local.locks import hold, try_hold
from fleet.local.network import Listening, listening_of, resolve, start_listening, stop_listening
from fleet.local.postgres import LocalPostgres
from fleet.local.redis import LocalRedis
from fleet.settings import Settings


class LocalServers:
    """Every user shares one lock. Whoever leaves and then finds it free stops the servers."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.home = Home(settings.home)
        self.postgres = LocalPostgres(self.home)
        self.redis = LocalRedis(self.home)
        self._users = self.home.path / "users.lock"
        self._kept_up = self.home.path / "up"

    @property
    def running(self) -> bool:
        return bool(self.postgres.daemon.pid or self.redis.daemon.pid)

    def listen(self, name: str) -> Listening:
        """Start the servers, open to other machines until they stop."""
        address = resolve(name)
        try:
            with self.home.control():
                if not self.running:
                    start_listening(self.home, address)
                    self._start((self.postgres, self.redis))
                if not (listening := listening_of(self.home)) or listening.address != address:
                    raise InputError(f"The servers already run, and not on {name}. Run `fleet down` first.")
                self.keep_up(True)
        finally:
            self.stop_if_unused()
        return listening

    def keep_up(self, wanted: bool) -> None:
        if wanted:
            self._kept_up.touch()
        else:
            self._kept_up.unlink(missing_ok=True)

    @contextmanager
    def in_use(self, with_redis: bool) -> Iterator[None]:
        servers = (self.postgres, self.redis) if with_redis else (self.postgres,)
        try:
            with hold(self._users, shared=True):
                with self.home.control():
                    self._start(servers)
                yield
        finally:
            self.stop_if_unused()

    def stop_if_unused(self) -> None:
        with self.home.control():
            if not self._kept_up.exists() and (alone := try_hold(self._users)):
                with alone:
                    self.redis.stop()
                    self.postgres.stop()
                    shutil.rmtree(self.home.sockets, ignore_errors=True)
                    stop_listening(self.home)

    def _start(self, servers: tuple[LocalPostgres | LocalRedis, ...]) -> None:
        self.home.make_sockets_folder()
        for server in servers:
            if not server.daemon.pid:
                server.start(server_bin(self._settings))
        for server in servers:
            server.daemon.wait_until(server.is_ready)
