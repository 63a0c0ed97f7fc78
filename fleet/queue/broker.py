"""Connections to Redis."""

from collections.abc import Iterator
from contextlib import contextmanager

from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from fleet.errors import InputError, UnavailableError
from fleet.settings import masked

SOCKET_TIMEOUT_S = 5


@contextmanager
def redis_errors(url: str, kind: type[Exception] = RedisError) -> Iterator[None]:
    try:
        yield
    except (RedisError, kind) as error:
        raise UnavailableError(
            f"Cannot use Redis at {masked(url)}. Check that it runs, and that the URL is right. ({error})"
        ) from error


def connect_redis(url: str, *, check: bool = True) -> Redis:
    """The client does not retry, which could publish a frame twice."""
    try:
        client: Redis = Redis.from_url(
            url, socket_timeout=SOCKET_TIMEOUT_S, socket_connect_timeout=SOCKET_TIMEOUT_S, retry=Retry(NoBackoff(), 0)
        )
    except ValueError:
        raise InputError("TOKENMILL_REDIS_URL must look like redis://:PASSWORD@HOST:6379/0.") from None
    if check:
        with redis_errors(url):
            client.ping()
    return client
