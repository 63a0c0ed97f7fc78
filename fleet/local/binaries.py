"""Finding the Postgres and Redis programs. They are fetched on first use, into a cache that all homes share."""

import logging
import subprocess
from pathlib import Path

from fleet.errors import UnavailableError
from fleet.local.daemon import own_command
from fleet.settings import Settings
from fleet.wording import join_with_and

log = logging.getLogger(__name__)

POSTGRES_MAJOR = 18
REDIS_MAJOR = 8

INSTALLED_MARKER = ".installed"
"""The programs hold their own path, so they cannot be installed aside and then moved. This file says they are whole."""

_PROGRAMS = ("initdb", "postgres", "redis-server")

# Under root, Postgres runs as the user nobody, who must be able to read its programs.
_READABLE_BY_ALL = 0o022


def server_bin(settings: Settings) -> Path:
    """The folder that has the servers' programs."""
    if settings.server_bin:
        _require_programs(settings.server_bin)
        return settings.server_bin
    prefix = settings.cache / f"postgres{POSTGRES_MAJOR}-redis{REDIS_MAJOR}"
    if not (prefix / INSTALLED_MARKER).exists():
        _fetch(prefix)
    return prefix / "bin"


def _require_programs(folder: Path) -> None:
    missing = [name for name in _PROGRAMS if not (folder / name).is_file()]
    if missing:
        raise UnavailableError(
            f"TOKENMILL_SERVER_BIN names {folder}, which lacks {join_with_and(missing)}."
            " Name a folder that has them, or unset it so that they are fetched.",
            code="server_programs_missing",
        )


def _fetch(prefix: Path) -> None:
    """Run the installer in a process of its own.

    It needs an asyncio loop, which cannot be started within a notebook's. It also needs its own umask, which in this
    process would apply to every thread.
    """
    log.info("Fetching Postgres and Redis into %s. This happens only once.", prefix)
    installer = subprocess.run(
        own_command("fleet.local.installer", str(prefix)),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        umask=_READABLE_BY_ALL,
        check=False,
    )
    if not (prefix / INSTALLED_MARKER).exists():
        raise UnavailableError(
            f"Cannot fetch Postgres and Redis into {prefix}. Check the network and TOKENMILL_CACHE, or set"
            f" TOKENMILL_SERVER_BIN to a folder that has {join_with_and(_PROGRAMS)}. ({installer.stderr.strip()})",
            code="server_programs_missing",
        )
