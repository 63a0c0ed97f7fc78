"""The local Postgres. It listens on a socket in a private folder, and on the network only if asked."""

import os
import pwd
import shutil
import signal
import subprocess
from pathlib import Path
from typing import Any

from fleet.errors import UnavailableError
from fleet.local.daemon import Daemon
from fleet.local.home import Home
from fleet.local.network import REMOTE_USER, listening_of

_USER = "tokenmill"
_SETTINGS = ("max_connections=400", "max_wal_size=4GB", "jit=off")
_ACCESS = f"local all all trust\nhost postgres {REMOTE_USER} all scram-sha-256\n"


class LocalPostgres:
    def __init__(self, home: Home) -> None:
        self.daemon = Daemon(home, "postgres")
        self._data = home.path / "postgres"
        self._sockets = home.sockets / "postgres"
        self._home = home

    @property
    def url(self) -> str:
        return f"postgresql://{_USER}@/postgres?host={self._sockets}&port={self._port}"

    @property
    def _port(self) -> int:
        """It names the socket too."""
        return listening.postgres_port if (listening := listening_of(self._home)) else 5432

    def start(self, programs: Path) -> None:
        if not self._data.exists():
            self._create(programs)
        self._check_version(programs)
        _make_own_folder(self._sockets)
        self._clear_stale_locks()
        data, identity = _entering(self._data)
        listening, access = listening_of(self._home), self._sockets / "access.conf"
        access.write_text(_ACCESS)  # initdb's own file trusts all who come over loopback.
        access.chmod(0o644)
        network = (f"listen_addresses={listening.address if listening else ''}", f"hba_file={access}")
        settings = [f"--{setting}" for setting in (*_SETTINGS, *network)]
        command = [str(programs / "postgres"), "-D", data, "-k", str(self._sockets), "-p", str(self._port), *settings]
        self.daemon.start(command, **identity)

    def is_ready(self) -> bool:
        """Postgres writes its pid on the first line of this file, and its state on the eighth."""
        try:
            lines = (self._data / "postmaster.pid").read_text().splitlines()
        except FileNotFoundError:
            return False
        return len(lines) >= 8 and lines[0] == str(self.daemon.pid) and lines[7].strip() == "ready"

    def stop(self) -> None:
        self.daemon.signal(signal.SIGINT)  # The fast shutdown, which does not wait for clients.
        self.daemon.join(patience_s=300)

    def _create(self, programs: Path) -> None:
        """Made aside and renamed, so that an interruption leaves no half of a database."""
        draft = self._data.with_suffix(".new")
        shutil.rmtree(draft, ignore_errors=True)
        _make_own_folder(draft)
        data, identity = _entering(draft)
        command = [str(programs / "initdb"), "-D", data, "-U", _USER, "--auth=trust", "-E", "UTF8", "--locale=C"]
        _run(command, **identity)
        draft.rename(self._data)

    def _clear_stale_locks(self) -> None:
        """Postgres takes any process with its old pid for itself, even a zombie or, in a new container, a stranger."""
        for path in (self._data / "postmaster.pid", self._sockets / f".s.PGSQL.{self._port}.lock"):
            if path.exists() and not _is_postgres(path.read_text().partition("\n")[0]):
                path.unlink()

    def _check_version(self, programs: Path) -> None:
        wanted = (self._data / "PG_VERSION").read_text().strip()
        found = _run([str(programs / "postgres"), "--version"]).split()[2].split(".")[0]
        if wanted != found:
            raise UnavailableError(
                f"{self._data} was made by Postgres {wanted}, and {programs} has Postgres {found}."
                f" Name a folder with Postgres {wanted} in TOKENMILL_SERVER_BIN."
            )


def _is_postgres(pid: str) -> bool:
    import psutil

    try:
        process = psutil.Process(int(pid))
        return process.name() == "postgres" and process.status() != psutil.STATUS_ZOMBIE
    except (ValueError, psutil.NoSuchProcess):
        return False


def _run(command: list[str], **options: Any) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True, **options)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = error.stderr.strip() if isinstance(error, subprocess.CalledProcessError) else error.strerror
        cure = " Under root it runs as nobody, who must be able to reach it." if options.get("user") else ""
        raise UnavailableError(f"Cannot run {command[0]}: {cause}.{cure}") from error
    return str(done.stdout)


def _make_own_folder(path: Path) -> None:
    path.mkdir(mode=0o700, exist_ok=True)
    if os.geteuid() == 0:
        nobody = pwd.getpwnam("nobody")
        os.chown(path, nobody.pw_uid, nobody.pw_gid)


def _entering(data: Path) -> tuple[str, dict[str, Any]]:
    """How Postgres names its data folder, and the options that start it there.

    Postgres refuses root, so under root it runs as nobody, who may not be let through the folders above
    the data. It starts inside the data instead, and names it by Linux's link to the working folder.
    """
    if os.geteuid() != 0:
        return str(data), {"cwd": data}
    nobody = pwd.getpwnam("nobody")
    return "/proc/self/cwd", {"cwd": data, "user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
