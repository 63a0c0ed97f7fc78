"""The Postgres and Redis programs, fetched from conda-forge once for all homes."""

import asyncio
import logging
import os
from pathlib import Path

from fleet.errors import UnavailableError
from fleet.local.locks import hold
from fleet.settings import Settings

log = logging.getLogger(__name__)

POSTGRES_MAJOR, REDIS_MAJOR = 18, 8
_PROGRAMS = ("initdb", "postgres", "redis-server")


def server_bin(settings: Settings) -> Path:
    if folder := settings.server_bin:
        if missing := [name for name in _PROGRAMS if not (folder / name).is_file()]:
            raise UnavailableError(f"TOKENMILL_SERVER_BIN names {folder}, which lacks {', '.join(missing)}.")
        return folder
    # The programs hold their own path, so they are installed in place and marked when whole.
    prefix = settings.cache / f"postgres{POSTGRES_MAJOR}-redis{REDIS_MAJOR}"
    installed = prefix / ".installed"
    if not installed.exists():
        mask = os.umask(0o022)  # Under root, Postgres runs as nobody.
        try:
            prefix.mkdir(parents=True, exist_ok=True)
            with hold(prefix.with_suffix(".lock")):
                if not installed.exists():
                    log.info("Fetching Postgres and Redis into %s. This happens once.", prefix)
                    asyncio.run(_install(prefix))
                    installed.touch()
        except Exception as error:  # rattler's errors have no common base.
            raise UnavailableError(
                f"Cannot fetch Postgres and Redis into {prefix}. Check the network and TOKENMILL_CACHE, or name"
                f" a folder that has {', '.join(_PROGRAMS)} in TOKENMILL_SERVER_BIN. ({error})"
            ) from error
        finally:
            os.umask(mask)
    return prefix / "bin"


async def _install(prefix: Path) -> None:
    import rattler

    downloads = prefix.with_name("downloads")
    packages = await rattler.solve(
        ["conda-forge"],
        [f"postgresql {POSTGRES_MAJOR}.*", f"redis-server {REDIS_MAJOR}.*"],
        gateway=rattler.Gateway(cache_dir=downloads / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(packages, prefix, cache_dir=downloads / "packages", show_progress=False)
