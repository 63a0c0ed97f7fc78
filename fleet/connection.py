"""Connecting to a fleet's Postgres and Redis, whether they are the user's own servers or the local ones."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from fleet.local.home import Home
from fleet.local.servers import LocalServers
from fleet.settings import Settings
from fleet.store.database import Database
from fleet.store.schema_version import SCHEMA_VERSION, migrate_schema, read_schema_version, require_current_schema


@dataclass(frozen=True, slots=True)
class Fleet:
    """The servers of a fleet, which any number of threads may share."""

    db: Database
    redis_url: str
    home: Home | None
    """The folder of the local servers, or None if the servers are the user's own."""


@contextmanager
def connect(settings: Settings, *, with_redis: bool = True, migrate: bool = False) -> Iterator[Fleet]:
    """Connect to the servers that the settings name, or else to the local ones. Any thread may call this.

    The local servers are started if need be, and run at least until the block ends. Their tables are upgraded by
    themselves, but those of the user's own Postgres only with `migrate`. Without `with_redis`, Redis is neither started
    nor checked.
    """
    with ExitStack() as stack:
        external_urls = settings.external_urls()
        if external_urls:
            redis_url = external_urls.redis
            home = None
            db = Database(external_urls.database)
        else:
            servers = LocalServers(settings)
            stack.enter_context(servers.in_use(with_redis))
            redis_url = servers.redis.url
            home = servers.home
            db = Database(servers.postgres.url, explain=home.name_full_disk)
        stack.enter_context(closing(db))
        if external_urls and not migrate:
            require_current_schema(db)
        elif read_schema_version(db) != SCHEMA_VERSION:
            migrate_schema(db)
        if with_redis:
            from fleet.queue.broker import connect_redis  # It is slow to import, and `producer status` must be quick.

            connect_redis(redis_url).close()
        yield Fleet(db, redis_url, home)
