"""Keeps the model's queue supplied and the work spread. Every worker does this, so there is no coordinator to lose."""

import time

from redis import Redis

from fleet.connection import Fleet
from fleet.queue.broker import redis_errors
from fleet.queue.celery_queue import Queue, own_queue
from fleet.store.workers import Worker, live_workers
from worker.leases.manager import LeaseManager
from worker.queue.celery_internals import has_urgent_tickets, lane_lengths, waiting_tickets

_SWEEP_S = 1


class Feeder:
    def __init__(self, fleet: Fleet, me: Worker, queue: Queue, redis: Redis, lease_manager: LeaseManager) -> None:
        self._fleet, self._me, self._queue, self._redis, self._lease_manager = fleet, me, queue, redis, lease_manager
        self._tickets_taken = 0
        self._next_sweep = 0.0

    def tick(self) -> None:
        taken, self._tickets_taken = (
            self._lease_manager.tickets_taken - self._tickets_taken,
            self._lease_manager.tickets_taken,
        )
        with redis_errors(self._fleet.redis_url):
            if time.monotonic() >= self._next_sweep:
                self._next_sweep = time.monotonic() + _SWEEP_S
                self._sweep()
            elif taken:
                self._queue.top_up()
            queues = (self._queue.name, own_queue(self._me.name))
            self._lease_manager.urgent = self._lease_manager.is_full and has_urgent_tickets(self._redis, queues)

    def _sweep(self) -> None:
        # One worker at a time reads the whole window. If the key is lost, two do, which does no harm.
        mine = self._redis.set(f"{self._queue.name}.sweep", 1, nx=True, px=int(_SWEEP_S * 900))
        self._queue.top_up(waiting_tickets(self._redis, self._queue.name) if mine else None)
        if mine:
            self._lease_manager.close_runs()  # Those that ended while no worker held their jobs.
        self._lease_manager.sessions.sweep()
        if self._lease_manager.has_waiting and not any(lane_lengths(self._redis, self._queue.name)):
            peers = [w for w in live_workers(self._fleet.db, self._me.model) if w.name != self._me.name]
            if hungry := sum(peer.hungry for peer in peers):
                self._lease_manager.share(hungry)
