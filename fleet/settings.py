"""The TOKENMILL_* variables."""

import os
import re
from pathlib import Path

import platformdirs
from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict

from fleet.errors import InputError


def _default_cache() -> Path:
    # Under root, Postgres runs as nobody, who cannot reach programs in root's home folder.
    return (platformdirs.site_cache_path if os.geteuid() == 0 else platformdirs.user_cache_path)("tokenmill")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TOKENMILL_", env_ignore_empty=True, frozen=True)

    redis_url: str | None = None
    database_url: str | None = None
    home: Path = Field(default_factory=lambda: platformdirs.user_data_path("tokenmill"))
    cache: Path = Field(default_factory=_default_cache)
    server_bin: Path | None = None
    flower_password: str | None = None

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


def masked(url: str) -> str:
    """The URL without its password, whether that stands before the host or in the query."""
    url = re.sub(r"([?&]\w*password=)[^&]*", r"\1***", url)
    return re.sub(r"^((?:[\w+]+://)?[^:/]*:)(?!//).+@", r"\1***@", url)


def model_name(name: str) -> str:
    """A model's name across the fleet: its Hub id, or the absolute path of its folder."""
    if not name or not name.isprintable():
        raise InputError(f"{name!r} is no model name; give a Hugging Face id or a folder.")
    path = os.path.expanduser(name)  # noqa: PTH111  Path raises on an unknown user.
    return os.path.abspath(path) if os.path.isdir(path) else name  # noqa: PTH100, PTH112  Links stay as typed.
