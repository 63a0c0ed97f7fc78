"""A run's events, whole: from Redis while it delivers them, and from Postgres where it does not."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import closing

from redis import RedisError
from redis.client import PubSub

from fleet.connection import Fleet
from fleet.queue.broker import SOCKET_TIMEOUT_S, connect_redis, redis_errors
from fleet.store.records import PAGE_JOBS, read_record, read_records
from fleet.store.runs import StoredRun, read_progress
from fleet.streams.decoder import Decoder
from fleet.streams.frames import Event, channel, run_done

_CHECK_S = 1.0


def follow(
    fleet: Fleet,
    run: StoredRun,
    job: tuple[int, str] | None,
    on_check: Callable[[], object],
    on_subscribed: Callable[[], None] = lambda: None,
) -> Iterator[Event]:
    """Ends with the `done` of `job`, a number and its id, or else with `run_done`; or when the run pauses itself."""
    db = fleet.db
    only, custom_id = job or (None, None)
    rows = range(only, only + 1) if only else range(1, run.total + 1)
    decoder = Decoder(run.name, run.total)

    def from_store() -> Iterator[Event]:
        for start in range(0, len(rows), PAGE_JOBS):
            page = rows[start : start + PAGE_JOBS]
            if not all(map(decoder.is_done, page)):
                for record in read_records(db, run, page):
                    yield from decoder.complete(record)

    with closing(connect_redis(fleet.redis_url)) as redis, redis.pubsub() as subscription:
        with redis_errors(fleet.redis_url):
            subscription.subscribe(channel(run.name, custom_id))
            subscription.get_message(timeout=SOCKET_TIMEOUT_S)  # Once confirmed, nothing falls between the two.
        on_subscribed()
        yield from from_store()
        while not ((progress := read_progress(db, run)).ended or progress.halted or (only and decoder.is_done(only))):
            on_check()
            for event in _listen(subscription):
                if event["type"] == "run_done":
                    break
                if decoder.accept_delta(event) if event["type"] == "delta" else decoder.accept_done(event):
                    yield event
                elif event["type"] == "done":
                    yield from decoder.complete(read_record(db, run, event["row"]))
                if only and decoder.is_done(only):
                    break
            if only:
                yield from from_store()
    yield from from_store()
    if progress.ended and not only:
        yield run_done(progress)


def _listen(subscription: PubSub) -> Iterator[Event]:
    """The events of the next second. redis-py subscribes again by itself when Redis is back."""
    deadline = time.monotonic() + _CHECK_S
    while (left := deadline - time.monotonic()) > 0:
        try:
            message = subscription.get_message(ignore_subscribe_messages=True, timeout=left)
        except RedisError:
            time.sleep(left)
            return
        if message:
            yield from json.loads(message["data"])["events"]
