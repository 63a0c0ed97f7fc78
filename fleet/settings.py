"""The TOKENMILL_* variables."""

import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import platformdirs

from fleet.errors import InputError


@dataclass(frozen=True, slots=True)
class Settings:
    """Not pydantic's, whose import alone would take a fifth of the second that `producer status` has."""

    home: Path
    cache: Path
    redis_url: str | None = None
    database_url: str | None = None
    server_bin: Path | None = None
    flower_password: str | None = None

    @classmethod
    def from_environment(cls) -> Self:
        # Under root, Postgres runs as nobody, who cannot reach programs in root's home folder.
        cache = platformdirs.site_cache_path if os.geteuid() == 0 else platformdirs.user_cache_path
        return cls(
            home=_folder("HOME") or platformdirs.user_data_path("tokenmill"),
            cache=_folder("CACHE") or cache("tokenmill"),
            redis_url=_variable("REDIS_URL"),
            database_url=_variable("DATABASE_URL"),
            server_bin=_folder("SERVER_BIN"),
            flower_password=_variable("FLOWER_PASSWORD"),
        )

    def as_variables(self) -> dict[str, str]:
        """The variables that give a child process these settings. An empty one counts as unset."""
        return {f"TOKENMILL_{name.upper()}": str(value or "") for name, value in asdict(self).items()}

    @property
    def kernel_cache(self) -> Path:
        return self.cache / "kernels"

    def external_urls(self) -> tuple[str, str] | None:
        """The Postgres and Redis URLs, or None if the local servers are to be used."""
        if self.database_url and self.redis_url:
            return self.database_url, self.redis_url
        if self.database_url or self.redis_url:
            raise InputError(
                "Only one of TOKENMILL_DATABASE_URL and TOKENMILL_REDIS_URL is set."
                " Set both, or neither for the local servers."
            )
        return None


def _variable(name: str) -> str | None:
    return os.environ.get(f"TOKENMILL_{name}") or None


def _folder(name: str) -> Path | None:
    return Path(value).expanduser().resolve() if (value := _variable(name)) else None


def masked(url: str) -> str:
    """The URL without its password, whether that stands before the host or in the query."""
    url = re.sub(r"(password=)[^&]*", r"\1***", url)
    return re.sub(r"^((?:[\w+]+://)?[^:/]*:)(?!//).+@", r"\1***@", url)


def model_name(name: str) -> str:
    """A model's name across the fleet: its Hub id, or the absolute path of its folder."""
    if not name or not name.isprintable():
        raise InputError(f"{name!r} is no model name; give a Hugging Face id or a folder.")
    path = os.path.expanduser(name)  # noqa: PTH111  Path raises on an unknown user.
    return os.path.abspath(path) if os.path.isdir(path) else name  # noqa: PTH100, PTH112  Links stay as typed.
