"""Gathers a worker's events into frames."""

import logging
from collections import defaultdict, deque
from collections.abc import Iterator

from redis import Redis, RedisError

from engine.results import Delta, Result, TokenDelta
from fleet.protocol.json_text import json_line
from fleet.store.runs import Progress
from fleet.streams.frames import JOB_CHANNELS, Event, JobStream, channel, run_done

log = logging.getLogger(__name__)

FRAME_S = 0.05
_MOST_BUFFERED = 200_000


class Publisher:
    """Any thread may add, and never waits. What Redis does not take is dropped: readers see the gap."""

    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._buffer: deque[tuple[JobStream, Delta | Result] | Progress] = deque(maxlen=_MOST_BUFFERED)
        self._failing = False

    def add(self, source: JobStream, news: Delta | Result) -> None:
        self._buffer.append((source, news))

    def add_run_end(self, progress: Progress) -> None:
        self._buffer.append(progress)

    def flush(self) -> None:
        if not self._buffer:
            return
        events = list(self._take())
        try:
            watched = set(self._redis.pubsub_channels(JOB_CHANNELS))
            frames: dict[tuple[str, str], list[Event]] = defaultdict(list)
            for run, source, event in events:
                frames[run, channel(run)].append(event)
                if source:
                    own = channel(run, source.custom_id)
                    if source.always_alone or own.encode() in watched:
                        frames[run, own].append(event)
            with self._redis.pipeline(transaction=False) as pipeline:
                for (run, name), frame in frames.items():
                    pipeline.publish(name, json_line({"run": run, "events": frame}))
                pipeline.execute()
            self._failing = False
        except RedisError as error:
            if not self._failing:
                log.warning("Streams are paused, because Redis does not answer: %s", error)
            self._failing = True

    def _take(self) -> Iterator[tuple[str, JobStream | None, Event]]:
        """The buffer as events. A delta that continues one already given out is added to it."""
        open_deltas: dict[tuple[JobStream, int], Event] = {}
        for _ in range(len(self._buffer)):
            item = self._buffer.popleft()
            if isinstance(item, Progress):
                yield item.run.name, None, run_done(item)
                continue
            source, news = item
            if isinstance(news, Result):
                yield source.run, source, source.done(news)
            elif (last := open_deltas.get((source, news.index))) and (
                last["offset"] + len(last["text"]) == news.offset
            ):
                last["text"] += news.text
                if isinstance(news, TokenDelta):
                    last["token_ids"] += news.token_ids
            else:
                open_deltas[source, news.index] = event = source.delta(news)
                yield source.run, source, event
