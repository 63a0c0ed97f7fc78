"""PgBouncer in transaction mode, in front of a Postgres on loopback. Debian's package `pgbouncer` has the program."""

import os
import shutil
from typing import Self

from benchmarks.servers.postgres import USER, postgres_url
from benchmarks.servers.process import LOOPBACK, ServerProcess

# With round robin, a client's transactions go to different server connections even when the pooler is not busy.
_CONFIG = """
[databases]
* = host={host} port={postgres_port}

[pgbouncer]
listen_addr = {host}
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = users.txt
pool_mode = transaction
default_pool_size = {pool_size}
max_client_conn = 500
server_round_robin = 1
server_login_retry = 1
"""


def find_pgbouncer() -> str | None:
    """The program's path, or None if it is not installed."""
    return shutil.which("pgbouncer", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))


class PgBouncer:
    """Shares `pool_size` connections to each database of the Postgres at `postgres_port` among all its clients."""

    def __init__(self, postgres_port: int, pool_size: int = 8) -> None:
        self._postgres_port = postgres_port
        self._pool_size = pool_size

    def __enter__(self) -> Self:
        self.process = ServerProcess("pgbouncer")
        try:
            self.restart()
        except BaseException:
            self.process.remove()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.process.remove()

    @property
    def url(self) -> str:
        return postgres_url(self.process.port)

    def restart(self) -> None:
        """Kill the pooler if it is running, which breaks all its connections, and start it."""
        program = find_pgbouncer()
        if not program:
            raise FileNotFoundError("PgBouncer is not installed. On Debian, run `apt-get install pgbouncer`.")
        self.process.stop()
        self.process.write("users.txt", f'"{USER}" ""\n')
        config = _CONFIG.format(
            host=LOOPBACK, port=self.process.port, postgres_port=self._postgres_port, pool_size=self._pool_size
        )
        config_file = self.process.write("pgbouncer.ini", config)
        self.process.start([program, config_file], self.process.accepts_connections)
