"""The local Redis. It keeps nothing on disk, and listens on a private socket, and on the network only if asked."""

import socket
from pathlib import Path

from fleet.local.daemon import Daemon, stop_all
from fleet.local.home import Home
from fleet.local.network import listening_of, write_secret


class LocalRedis:
    def __init__(self, home: Home) -> None:
        self.daemon = Daemon(home, "redis")
        self._socket = home.sockets / "redis.sock"
        self._home = home

    @property
    def url(self) -> str:
        listening = listening_of(self._home)
        return f"unix://{f':{listening.redis_password}@' if listening else ''}{self._socket}"

    def start(self, programs: Path) -> None:
        settings = {
            "port": "0",
            "unixsocket": str(self._socket),
            "unixsocketperm": "700",
            "save": "",
            "maxmemory-policy": "noeviction",
            "locale-collate": "C",  # Redis will not start under a locale that is not installed.
        }
        secret, listening = self._socket.with_name("redis.conf"), listening_of(self._home)
        write_secret(secret, f"requirepass {listening.redis_password}" if listening else "")  # All can read a flag.
        if listening:
            settings |= {"port": str(listening.redis_port), "bind": str(listening.address)}
        flags = [word for name, value in settings.items() for word in (f"--{name}", value)]
        self.daemon.start([programs / "redis-server", secret, *flags], cwd=self._socket.parent)

    def is_ready(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self._socket)) == 0

    def stop(self) -> None:
        stop_all([self.daemon])
