"""Keeps the model's queue supplied. Every worker does this, so there is no coordinator to lose."""

import time

from redis import Redis

from fleet.broker import redis_errors
from fleet.queue import Queue
from worker.celery_internals import waiting_tickets

_SWEEP_S = 1.0


class Feeder:
    def __init__(self, queue: Queue, redis: Redis, redis_url: str) -> None:
        self._queue, self._redis, self._redis_url = queue, redis, redis_url
        self._taken = False
        self._next_sweep = 0.0

    def ticket_taken(self) -> None:
        self._taken = True

    def tick(self) -> None:
        taken, self._taken = self._taken, False
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + _SWEEP_S
            with redis_errors(self._redis_url):
                waiting = waiting_tickets(self._redis, self._queue.name)
            self._queue.top_up(waiting)
        elif taken:
            self._queue.top_up()
