"""The local Redis. It keeps nothing on disk, and listens on a private Unix socket, and on the network if asked to."""

import socket
from pathlib import Path

from fleet.local.daemon import Daemon, stop_all
from fleet.local.home import Home
from fleet.local.network import network_access, write_secret


class LocalRedis:
    """The Redis of one home."""

    def __init__(self, home: Home) -> None:
        self.daemon = Daemon(home, "redis")
        self._home = home
        self._socket = home.sockets / "redis.sock"

    @property
    def url(self) -> str:
        access = network_access(self._home)
        if access:
            return f"unix://:{access.redis_password}@{self._socket}"
        return f"unix://{self._socket}"

    def start(self, programs: Path) -> None:
        """Start the server from this folder of programs."""
        settings = {
            "port": "0",  # Port 0 turns TCP off.
            "unixsocket": str(self._socket),
            "unixsocketperm": "700",
            "save": "",
            "maxmemory-policy": "noeviction",
            "locale-collate": "C",  # Redis will not start under a locale that is not installed.
        }
        # The password goes into a file, because every user of the machine can read a process's flags.
        config = ""
        access = network_access(self._home)
        if access:
            settings["port"] = str(access.redis_port)
            settings["bind"] = str(access.address)
            config = f"requirepass {access.redis_password}"
        config_file = self._socket.with_name("redis.conf")
        write_secret(config_file, config)
        command = [str(programs / "redis-server"), str(config_file)]
        for name, value in settings.items():
            command += [f"--{name}", value]
        self.daemon.start(command, cwd=self._socket.parent)

    def is_ready(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self._socket)) == 0

    def stop(self) -> None:
        stop_all([self.daemon])
