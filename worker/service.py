"""A worker's life: join the fleet, load the model, serve, hand work back, leave."""

import atexit
import gc
import logging
import os
import signal
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from fleet.connection import Fleet
from fleet.errors import UnavailableError
from fleet.protocol.jobs import CHUNK_JOBS
from fleet.queue.broker import connect_redis
from fleet.queue.celery_queue import Queue, own_queue
from fleet.store.workers import Worker, leave, worker_name
from fleet.streams.publisher import FRAME_S, Publisher
from worker.backends.base import Backend
from worker.backends.supervisor import TICK_S, Supervisor
from worker.leases.manager import LeaseManager
from worker.monitoring.gauges import Gauges
from worker.monitoring.health import ServingParts, WorkerHealth
from worker.monitoring.http import serve_metrics
from worker.monitoring.job_metrics import JobMetrics
from worker.periodic import PeriodicThread
from worker.queue.celery_internals import consume, request_stop
from worker.queue.feeder import Feeder
from worker.reloader import Reloader

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Timeouts:
    grace_s: float = 25
    idle_s: float | None = None
    stall_s: float | None = None


class Service:
    def __init__(self, fleet: Fleet, model: str, timeouts: Timeouts) -> None:
        self._fleet, self._timeouts = fleet, timeouts
        self._me = Worker(worker_name(os.getpid()), model, os.getpid())
        self._job_metrics, self._health = JobMetrics(), WorkerHealth(fleet.db, self._me)

    def run(self, load: Callable[[str | None], Backend], metrics_address: str, metrics_port: int) -> None:
        """`load` takes the weights, if they are not the model's own."""
        health, weights = self._health, Reloader(self._fleet.db, self._me.model, load)
        self._job_metrics.registry.register(Gauges(self._fleet.db, health))
        try:
            with serve_metrics(metrics_address, metrics_port, self._job_metrics.registry, health.describe) as url:
                health.me = replace(self._me, metrics_url=url)
                with PeriodicThread("heartbeat", 1, health.beat):
                    supervisor = Supervisor(weights.start_backend, self._timeouts.stall_s)
                    try:
                        self._serve(supervisor, weights)
                    finally:
                        supervisor.backend.close()
        finally:
            with suppress(UnavailableError):
                leave(self._fleet.db, self._me)
        if supervisor.exit_reason:
            raise UnavailableError(f"This worker withdraws: {supervisor.exit_reason}")
        log.info("%s has stopped.", self._me.name)

    def _serve(self, supervisor: Supervisor, weights: Reloader) -> None:
        db, info = self._fleet.db, supervisor.backend.info
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: request_stop())
        gc.freeze()  # Sweeps over the imported libraries would hold up the tokens.
        atexit.register(gc.unfreeze)  # Triton complains of what is not freed at exit.
        queue = Queue(db, self._fleet.redis_url, self._me.model)
        with closing(connect_redis(self._fleet.redis_url, check=False)) as redis:
            publisher = Publisher(redis)
            lease_manager = LeaseManager(db, self._me, supervisor, publisher, self._job_metrics, self._timeouts.grace_s)
            self._health.parts = ServingParts(supervisor, lease_manager, weights)

            def supervise() -> None:
                supervisor.tick()
                if supervisor.exit_reason or lease_manager.idle_s > (self._timeouts.idle_s or float("inf")):
                    request_stop()

            with (
                PeriodicThread("supervisor", TICK_S, supervise, patience_s=1),
                PeriodicThread("reloader", 1, lambda: weights.tick(supervisor.backend, lease_manager), patience_s=0.1),
                PeriodicThread("publisher", FRAME_S, publisher.flush),
                PeriodicThread("lease manager", FRAME_S, lease_manager.tick),
                PeriodicThread("feeder", 2 * FRAME_S, Feeder(self._fleet, self._me, queue, redis, lease_manager).tick),
            ):
                log.info("%s is ready.", self._me.name)
                threads = 2 * info.max_sequences + CHUNK_JOBS  # At worst a chunk is one sequence, running or waiting.
                queues = [queue.name, own_queue(self._me.name)]
                consume(queue.app, self._me.name, queues, threads, lease_manager, self._health.figures)
