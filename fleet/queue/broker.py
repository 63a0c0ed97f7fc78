"""Connections to Redis, and its failures as errors that a user can act on."""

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
    """Within this block, redis-py's errors and those of `kind` become an `UnavailableError`."""
    try:
        yield
    except (RedisError, kind) as error:
        raise UnavailableError(
            f"Cannot use Redis at {masked(url)}. Check that it is running, and that the URL is right. ({error})",
            code="redis_unavailable",
        ) from error


def connect_redis(url: str, *, check: bool = True) -> Redis:
    """A Redis client. With `check`, the server must answer a ping first.

    The client never retries a command, because that could publish a stream frame twice.
    """
    no_retries = Retry(NoBackoff(), retries=0)
    try:
        client: Redis = Redis.from_url(
            url, socket_timeout=SOCKET_TIMEOUT_S, socket_connect_timeout=SOCKET_TIMEOUT_S, retry=no_retries
        )
    except ValueError:
        message = "TOKENMILL_REDIS_URL is not valid. It must look like redis://:PASSWORD@HOST:6379/0."
        raise InputError(message, code="invalid_setting") from None
    if check:
        with redis_errors(url):
            client.ping()
    return client
