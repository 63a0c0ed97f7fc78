"""The program that installs Postgres and Redis from conda-forge. `binaries.py` runs it, with the folder to fill."""

import asyncio
import sys
from pathlib import Path

import rattler

from fleet.local.binaries import INSTALLED_MARKER, POSTGRES_MAJOR, REDIS_MAJOR
from fleet.local.locks import locked


def install(prefix: Path) -> None:
    """If several processes call this at once, one installs and the others wait for it."""
    prefix.mkdir(parents=True, exist_ok=True)
    marker = prefix / INSTALLED_MARKER
    with locked(prefix.with_suffix(".lock")):
        if not marker.exists():
            asyncio.run(_download_and_unpack(prefix))
            marker.touch()


async def _download_and_unpack(prefix: Path) -> None:
    downloads = prefix.with_name("downloads")
    packages = await rattler.solve(
        ["conda-forge"],
        [f"postgresql {POSTGRES_MAJOR}.*", f"redis-server {REDIS_MAJOR}.*"],
        gateway=rattler.Gateway(cache_dir=downloads / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(packages, prefix, cache_dir=downloads / "packages", show_progress=False)


if __name__ == "__main__":
    try:
        install(Path(sys.argv[1]))
    except Exception as error:  # rattler's errors have no common base class.
        sys.exit(str(error))
