"""A command's way to the servers, whether they are the user's or the local ones."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from fleet.local.home import Home
from fleet.local.servers import LocalServers
from fleet.settings import Settings
from fleet.store.database import SCHEMA_VERSION, Database


@dataclass(frozen=True, slots=True)
class Fleet:
    db: Database
    redis_url: str
    home: Home | None
    """Set if the servers are the local ones."""


@contextmanager
def connect(settings: Settings, *, with_redis: bool = True, migrate: bool = False) -> Iterator[Fleet]:
    """The local servers run at least as long as this block, and their schema is kept current."""
    with ExitStack() as stack:
        if urls := settings.external_urls():
            (database_url, redis_url), home = urls, None
        else:
            local = LocalServers(settings)
            stack.enter_context(local.in_use(with_redis))
            database_url, redis_url, home = local.postgres.url, local.redis.url, local.home
        db = stack.enter_context(closing(Database(database_url)))
        if not (home or migrate):
            db.require_current_schema()
        elif db.schema_version() != SCHEMA_VERSION:
            db.migrate()
        if with_redis:
            from fleet.queue.broker import connect_redis  # Slow to import, and `producer status` must be quick.

            connect_redis(redis_url).close()
        yield Fleet(db, redis_url, home)
