"""A worker's life: join the fleet, load the model, serve, hand work back, leave."""

import atexit
import gc
import logging
import os
import signal
import socket
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from engine.api import Engine
from fleet.broker import connect_redis
from fleet.connection import Fleet
from fleet.errors import UnavailableError
from fleet.queue import Queue
from fleet.store.tickets import LEASE_S
from fleet.store.workers import Worker, beat, leave
from fleet.streams.publisher import FRAME_S, Publisher
from worker.celery_internals import consume, request_stop
from worker.engines import load_engine
from worker.feeder import Feeder
from worker.ledger import Ledger
from worker.ticker import Ticker

log = logging.getLogger(__name__)


class Service:
    def __init__(self, fleet: Fleet, model: str) -> None:
        self._fleet = fleet
        self._me = Worker(f"worker-{os.getpid()}@{socket.gethostname()}", model, os.getpid())

    def run(self, engine_settings: dict[str, Any]) -> None:
        try:
            with Ticker("heartbeat", LEASE_S / 4, self._beat), load_engine(self._me.model, engine_settings) as engine:
                self._serve(engine)
                if engine.failure:
                    raise UnavailableError(str(engine.failure))
        finally:
            with suppress(UnavailableError):
                leave(self._fleet.db, self._me)

    def _beat(self) -> None:
        beat(self._fleet.db, self._me)

    def _serve(self, engine: Engine) -> None:
        db, redis_url = self._fleet.db, self._fleet.redis_url
        self._me = replace(self._me, device=engine.info.device, ready=True)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: request_stop())
        gc.freeze()  # Sweeps over the imported libraries would hold up the tokens.
        atexit.register(gc.unfreeze)  # Triton complains of what is not freed at exit.
        queue = Queue(db, redis_url, self._me.model)
        with closing(connect_redis(redis_url)) as redis:
            publisher = Publisher(redis)
            feeder = Feeder(queue, redis, redis_url)
            ledger = Ledger(db, self._me, engine, publisher, feeder.ticket_taken)
            with (
                Ticker("publisher", FRAME_S, publisher.flush),
                Ticker("ledger", FRAME_S, ledger.tick),
                Ticker("feeder", FRAME_S, feeder.tick),
                Ticker("watchdog", 0.5, lambda: request_stop() if engine.failure else None),
            ):
                log.info("%s is ready.", self._me.name)
                self._beat()
                # At worst a chunk is one sequence, running or waiting.
                consume(queue.app, self._me.name, queue.name, 2 * engine.info.max_sequences, ledger)
        log.info("%s has stopped.", self._me.name)
