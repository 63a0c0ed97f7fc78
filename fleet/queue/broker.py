"""Connections to Redis, the checks that it can serve a fleet, and its failures as errors that a user can act on."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from redis import ConnectionPool, Redis, RedisError
from redis.backoff import NoBackoff
from redis.exceptions import ClusterError, MovedError, NoPermissionError, ReadOnlyError
from redis.retry import Retry

from fleet.errors import UnavailableError
from fleet.queue.redis_url import SOCKET_TIMEOUT_S, RedisAddress
from fleet.settings import masked
from fleet.url_passwords import describe_cause

_PROBE_KEYS = ("tokenmill.probe", "tokenmill.other-probe")
"""These never exist. A cluster would keep them in different slots."""


@contextmanager
def redis_errors(url: str, kind: type[Exception] = RedisError) -> Iterator[None]:
    """Within this block, redis-py's errors and those of `kind` become an `UnavailableError`."""
    try:
        yield
    except (RedisError, kind) as error:
        raise _translate(url, error) from error


def connect_redis(url: str, *, check: bool = True) -> Redis:
    """A Redis client. With `check`, the server must answer first, and must not be a cluster.

    The client never retries a command, because that could publish a stream frame twice. It drops a connection whose
    server has become a replica, so that the next command looks the address up anew.
    """
    no_retries = Retry(NoBackoff(), retries=0)
    pool = ConnectionPool(**RedisAddress.parse(url).options, retry=no_retries, retry_on_error=[ReadOnlyError])
    client = Redis.from_pool(pool)
    if check:
        try:
            with redis_errors(url):
                client.ping()
                with suppress(NoPermissionError):
                    client.exists(*_PROBE_KEYS)
        except UnavailableError:
            client.close()
            raise
    return client


def probe_for_replica(redis: Redis) -> None:
    """Send a write that changes nothing, which a replica answers with ReadOnlyError. `redis` may be a pipeline.

    Publishing and subscribing go on working on a primary that has been demoted, so they need this to notice it.
    """
    redis.set(_PROBE_KEYS[0], "", xx=True)


def require_channels(url: str) -> None:
    """Check that the URL's user may listen on the channel without which Celery cannot run a worker."""
    control_channel = f"/{RedisAddress.parse(url).db}.celery.pidbox"
    with closing(connect_redis(url, check=False)) as redis, redis.pubsub() as subscription, redis_errors(url):
        subscription.psubscribe(control_channel)
        subscription.get_message(timeout=SOCKET_TIMEOUT_S)


def _translate(url: str, error: Exception) -> UnavailableError:
    server = f"Redis at {masked(url)}"
    cause = f"({describe_cause(url, error)})"
    original = error if isinstance(error, RedisError) else error.__cause__  # kombu wraps redis-py's errors.
    if _is_from_cluster(original):
        message = f"{server} is in cluster mode, which Celery cannot use. Use a Redis with cluster mode off. {cause}"
        return UnavailableError(message, code="redis_cluster_mode")
    if isinstance(original, NoPermissionError):
        message = (
            f"The ACL of {server} denies its user something that Tokenmill needs. Allow it the keys and also the"
            f" channels, as `ACL SETUSER NAME allkeys allchannels +@all -@dangerous` does. {cause}"
        )
        return UnavailableError(message, code="redis_permission_denied")
    if isinstance(original, ReadOnlyError):
        message = f"{server} is a replica. Unless a failover is under way, check that the URL is the primary's. {cause}"
    else:
        message = f"Cannot use {server}. Check that it is running, and that the URL is right. {cause}"
    return UnavailableError(message, code="redis_unavailable")


def _is_from_cluster(error: BaseException | None) -> bool:
    if isinstance(error, ClusterError | MovedError):
        return True
    # These two have no class of their own in every version of redis-py.
    return any(words in str(error) for words in ("hash to the same slot", "in cluster mode"))
