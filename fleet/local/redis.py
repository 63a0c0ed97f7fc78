"""The local Redis. It keeps nothing on disk, and listens only on a private socket."""

import socket
from pathlib import Path

from fleet.local.daemon import Daemon, stop_all
from fleet.local.home import Home


class LocalRedis:
    def __init__(self, home: Home) -> None:
        self.daemon = Daemon(home, "redis")
        self._socket = home.sockets / "redis.sock"
        self.url = f"unix://{self._socket}"

    def start(self, programs: Path) -> None:
        settings = {
            "port": "0",
            "unixsocket": str(self._socket),
            "unixsocketperm": "700",
            "save": "",
            "maxmemory-policy": "noeviction",
            "locale-collate": "C",  # Redis will not start under a locale that is not installed.
        }
        flags = [word for name, value in settings.items() for word in (f"--{name}", value)]
        self.daemon.start([programs / "redis-server", *flags], cwd=self._socket.parent)

    def is_ready(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self._socket)) == 0

    def stop(self) -> None:
        stop_all([self.daemon])
