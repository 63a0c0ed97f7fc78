"""All that rests on Celery's and kombu's internals. tests/worker/test_celery_internals.py guards it."""

import json
import threading
from collections.abc import Callable
from typing import Any, Protocol

from celery import Celery, bootsteps
from celery.app.trace import setup_worker_optimizations
from celery.concurrency.thread import TaskPool
from celery.platforms import EX_OK
from celery.worker import state
from kombu.transport import virtual
from redis import Redis

from fleet.queue import TASK_NAME

_GATE_POLL_S = 0.02


class ChunkRunner(Protocol):
    def wants_more(self) -> bool: ...

    def run(self, chunk: int, epoch: int, on_submitted: Callable[[], None]) -> str: ...

    def drain(self) -> None: ...

    def figures(self) -> dict[str, Any]: ...


def waiting_tickets(redis: Redis, queue: str) -> list[tuple[int, int]]:
    """The (chunk, epoch) of each ticket in the queue, which is a list of JSON messages."""
    ids = [json.loads(message)["headers"]["id"].split("-") for message in redis.lrange(queue, 0, -1)]
    return [(int(chunk), int(epoch)) for _, chunk, epoch in ids]


def request_stop() -> None:
    """Begin a warm shutdown. Safe from any thread and from a signal handler."""
    state.should_stop = EX_OK  # type: ignore[assignment]


def consume(app: Celery, name: str, queue: str, threads: int, runner: ChunkRunner) -> None:
    """Run a Celery worker until it is asked to stop. Each task holds a thread until its chunk ends."""
    submitted: set[str] = set()
    lock = threading.Lock()

    @app.task(name=TASK_NAME, bind=True, shared=False)
    def run_chunk(task: Any, chunk: int, epoch: int) -> str:
        task_id = task.request.id

        def on_submitted() -> None:
            with lock:
                submitted.add(task_id)

        try:
            return runner.run(chunk, epoch, on_submitted)
        finally:
            with lock:
                submitted.discard(task_id)

    def gate_is_open() -> bool:
        """A ticket that was received counts as demand met, although the engine has not seen its jobs yet."""
        with lock:
            return len(state.reserved_requests) <= len(submitted) and runner.wants_more()

    class Gate(bootsteps.StartStopStep):
        """Takes a ticket from Redis only when the engine wants more. It is set anew on each connection."""

        requires = ("celery.worker.consumer.tasks:Tasks",)

        def start(self, consumer: Any) -> None:
            qos = consumer.task_consumer.channel.qos
            has_a_thread = qos.can_consume
            qos.can_consume = lambda: has_a_thread() and gate_is_open()
            # The event loop asks the gate only when something wakes it.
            self._timer = consumer.timer.call_repeatedly(_GATE_POLL_S, lambda: None)

        def stop(self, consumer: Any) -> None:
            if timer := getattr(self, "_timer", None):
                timer.cancel()

    class Pool(TaskPool):
        def on_close(self) -> None:
            """Every warm shutdown passes here, Flower's too."""
            runner.drain()

        def _get_info(self) -> Any:
            return {**super()._get_info(), **runner.figures()}  # type: ignore[misc]

    # Tickets that a stopping worker had taken come back through their leases.
    virtual.QoS.restore_at_shutdown = False
    app.steps["consumer"].add(Gate)
    setup_worker_optimizations(app, name)  # Without this, the pool's threads look for the task in another app.
    # Unlike `app.Worker`, the controller leaves signals and logging alone.
    app.WorkController(
        hostname=name, pool_cls=Pool, concurrency=threads, queues=[queue], without_gossip=True, without_mingle=True
    ).start()
