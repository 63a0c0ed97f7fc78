"""A worker's life: join the fleet, load the model, serve, hand work back, leave."""

import atexit
import gc
import logging
import os
import signal
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from engine.api import Engine
from fleet.connection import Fleet
from fleet.errors import UnavailableError
from fleet.protocol.jobs import CHUNK_JOBS
from fleet.queue.broker import connect_redis
from fleet.queue.celery_queue import Queue, own_queue
from fleet.store.workers import Worker, leave, worker_name
from fleet.streams.publisher import FRAME_S, Publisher
from worker.celery_internals import consume, request_stop
from worker.feeder import Feeder
from worker.gauges import Gauges
from worker.ledger import Ledger
from worker.meters import Meters
from worker.monitor import monitoring
from worker.supervisor import TICK_S, Supervisor
from worker.ticker import Ticker
from worker.vitals import Parts, Vitals
from worker.weights import Weights

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Patience:
    grace_s: float = 25
    idle_s: float | None = None
    stall_s: float | None = None


class Service:
    def __init__(self, fleet: Fleet, model: str, patience: Patience) -> None:
        self._fleet, self._patience = fleet, patience
        self._me = Worker(worker_name(os.getpid()), model, os.getpid())
        self._meters, self._vitals = Meters(), Vitals(fleet.db, self._me)

    def run(self, load: Callable[[str | None], Engine], metrics_address: str, metrics_port: int) -> None:
        """`load` takes the weights, if they are not the model's own."""
        vitals, weights = self._vitals, Weights(self._fleet.db, self._me.model, load)
        self._meters.registry.register(Gauges(self._fleet.db, vitals))
        try:
            with monitoring(metrics_address, metrics_port, self._meters.registry, vitals.describe) as url:
                vitals.me = replace(self._me, metrics_url=url)
                with Ticker("heartbeat", 1, vitals.beat):
                    supervisor = Supervisor(weights.start_engine, self._patience.stall_s)
                    try:
                        self._serve(supervisor, weights)
                    finally:
                        supervisor.engine.close()
        finally:
            with suppress(UnavailableError):
                leave(self._fleet.db, self._me)
        if supervisor.verdict:
            raise UnavailableError(f"This worker withdraws: {supervisor.verdict}")
        log.info("%s has stopped.", self._me.name)

    def _serve(self, supervisor: Supervisor, weights: Weights) -> None:
        db, info = self._fleet.db, supervisor.engine.info
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: request_stop())
        gc.freeze()  # Sweeps over the imported libraries would hold up the tokens.
        atexit.register(gc.unfreeze)  # Triton complains of what is not freed at exit.
        queue = Queue(db, self._fleet.redis_url, self._me.model)
        with closing(connect_redis(self._fleet.redis_url, check=False)) as redis:
            publisher = Publisher(redis)
            ledger = Ledger(db, self._me, supervisor, publisher, self._meters, self._patience.grace_s)
            self._vitals.parts = Parts(supervisor, ledger, weights)

            def supervise() -> None:
                supervisor.tick()
                if supervisor.verdict or ledger.idle_s > (self._patience.idle_s or float("inf")):
                    request_stop()

            with (
                Ticker("supervisor", TICK_S, supervise, patience_s=1),
                Ticker("reloader", 1, lambda: weights.tick(supervisor.engine, ledger), patience_s=0.1),
                Ticker("publisher", FRAME_S, publisher.flush),
                Ticker("ledger", FRAME_S, ledger.tick),
                Ticker("feeder", 2 * FRAME_S, Feeder(self._fleet, self._me, queue, redis, ledger).tick),
            ):
                log.info("%s is ready.", self._me.name)
                threads = 2 * info.max_sequences + CHUNK_JOBS  # At worst a chunk is one sequence, running or waiting.
                queues = [queue.name, own_queue(self._me.name)]
                consume(queue.app, self._me.name, queues, threads, ledger, self._vitals.figures)
