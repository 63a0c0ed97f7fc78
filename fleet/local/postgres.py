"""The local Postgres. It listens on a Unix socket in a private folder, and on the network only if asked to."""

import os
import pwd
import shutil
import signal
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

from fleet.errors import UnavailableError
from fleet.local.daemon import Daemon, stop_all
from fleet.local.home import Home
from fleet.local.network import REMOTE_USER, USUAL_POSTGRES_PORT, network_access

_USER = "tokenmill"
_SERVER_FLAGS = ("--max_connections=400", "--max_wal_size=4GB", "--jit=off")
_STOP_TIMEOUT_S = 300

# This replaces the pg_hba.conf of initdb, which trusts everyone who connects over loopback.
_ACCESS_RULES = f"local all all trust\nhost postgres {REMOTE_USER} all scram-sha-256\n"

# Postgres writes its pid and its state on these lines of postmaster.pid.
_PID_LINE = 0
_STATE_LINE = 7


class LocalPostgres:
    """The Postgres of one home."""

    def __init__(self, home: Home) -> None:
        self.daemon = Daemon(home, "postgres")
        self._home = home
        self._data = home.path / "postgres"
        self._sockets = home.sockets / "postgres"
        self._started_marker = home.pids / "postgres.started"

    @property
    def url(self) -> str:
        return f"postgresql://{_USER}@/postgres?host={self._sockets}&port={self._port}"

    @property
    def has_died(self) -> bool:
        """Whether the server was started, and has exited although `stop` was not called."""
        return self._started_marker.exists() and not self.daemon.pid

    @property
    def _port(self) -> int:
        """The port is also part of the Unix socket's name."""
        access = network_access(self._home)
        return access.postgres_port if access else USUAL_POSTGRES_PORT

    def start(self, programs: Path) -> None:
        """Start the server from this folder of programs. The database is created on the first start."""
        if not self._data.exists():
            self._create_database(programs)
        self._check_version(programs)
        _make_own_folder(self._sockets)
        self._remove_stale_lock_files()
        rules_file = self._sockets / "access.conf"
        rules_file.write_text(_ACCESS_RULES)
        rules_file.chmod(0o644)
        access = network_access(self._home)
        address = access.address if access else ""
        launch = _entering(self._data)
        command = [str(programs / "postgres"), "-D", launch.data_path, "-k", str(self._sockets), "-p", str(self._port)]
        command += _SERVER_FLAGS
        command += [f"--listen_addresses={address}", f"--hba_file={rules_file}"]
        self.daemon.start(command, **launch.popen_options)
        self._started_marker.touch()

    def is_ready(self) -> bool:
        try:
            lines = (self._data / "postmaster.pid").read_text().splitlines()
        except FileNotFoundError:
            return False
        if len(lines) <= _STATE_LINE:
            return False
        return lines[_PID_LINE] == str(self.daemon.pid) and lines[_STATE_LINE].strip() == "ready"

    def stop(self) -> None:
        self._started_marker.unlink(missing_ok=True)
        # SIGINT asks for Postgres's fast shutdown, which does not wait for clients to leave.
        stop_all([self.daemon], signal.SIGINT, _STOP_TIMEOUT_S)

    def _create_database(self, programs: Path) -> None:
        """It is made aside and then renamed, so that an interruption does not leave half a database."""
        draft = self._data.with_suffix(".new")
        shutil.rmtree(draft, ignore_errors=True)
        _make_own_folder(draft)
        launch = _entering(draft)
        command = [str(programs / "initdb"), "-D", launch.data_path, "-U", _USER]
        command += ["--auth=trust", "-E", "UTF8", "--locale=C"]
        _run(command, **launch.popen_options)
        draft.rename(self._data)

    def _remove_stale_lock_files(self) -> None:
        """Postgres refuses to start while any process has the pid in these files.

        After a crash that may be a zombie or, in a new container, a process that has nothing to do with it.
        """
        for path in (self._data / "postmaster.pid", self._sockets / f".s.PGSQL.{self._port}.lock"):
            if not path.exists():
                continue
            pid, _, _ = path.read_text().partition("\n")
            if not _is_live_postgres(pid):
                path.unlink()

    def _check_version(self, programs: Path) -> None:
        data_major = (self._data / "PG_VERSION").read_text().strip()
        program_major = _major_version(programs)
        if data_major != program_major:
            raise UnavailableError(
                f"The database in {self._data} was made by Postgres {data_major}, but {programs} has Postgres"
                f" {program_major}. Set TOKENMILL_SERVER_BIN to a folder that has Postgres {data_major}.",
                code="postgres_version_mismatch",
            )


class _Launch(NamedTuple):
    """How to run a Postgres program on a data folder."""

    data_path: str
    """The value for its -D flag."""
    popen_options: dict[str, Any]


def _entering(data: Path) -> _Launch:
    """How to run a Postgres program inside this data folder.

    Postgres refuses to run as root, so under root it runs as the user nobody, who may not be allowed through the
    folders above the data. It starts inside the data instead, and names it by Linux's link to the working folder.
    """
    if os.geteuid() != 0:
        return _Launch(str(data), {"cwd": data})
    nobody = pwd.getpwnam("nobody")
    return _Launch("/proc/self/cwd", {"cwd": data, "user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []})


def _make_own_folder(path: Path) -> None:
    """Create a private folder that belongs to the user as whom Postgres runs."""
    path.mkdir(mode=0o700, exist_ok=True)
    if os.geteuid() == 0:
        nobody = pwd.getpwnam("nobody")
        os.chown(path, nobody.pw_uid, nobody.pw_gid)


def _major_version(programs: Path) -> str:
    output = _run([str(programs / "postgres"), "--version"])  # For example: postgres (PostgreSQL) 18.1
    _program, _product, version, *_build = output.split()
    major, _, _ = version.partition(".")
    return major


def _is_live_postgres(pid: str) -> bool:
    import psutil

    try:
        process = psutil.Process(int(pid))
        return process.name() == "postgres" and process.status() != psutil.STATUS_ZOMBIE
    except (ValueError, psutil.NoSuchProcess):
        return False


def _run(command: list[str], **popen_options: Any) -> str:
    """Run one of Postgres's programs to its end, and return its output."""
    try:
        finished = subprocess.run(command, capture_output=True, text=True, check=True, **popen_options)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = error.strerror if isinstance(error, OSError) else error.stderr.strip()
        message = f"Cannot run {command[0]}: {cause}."
        if popen_options.get("user"):
            message += " Under root, Postgres runs as the user nobody, who must be able to reach that program."
        raise UnavailableError(message, code="server_start_failed") from error
    return str(finished.stdout)
