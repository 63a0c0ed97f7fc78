"""All that rests on Celery's and kombu's internals. tests/worker/test_celery_internals.py guards it."""

import json
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from celery import Celery, bootsteps, signals
from celery.app.trace import setup_worker_optimizations
from celery.concurrency.thread import TaskPool
from celery.exceptions import Ignore
from celery.platforms import EX_OK
from celery.worker import WorkController, state
from kombu.transport import virtual
from kombu.transport.redis import Channel
from redis import Redis

from fleet.queue.celery_queue import TASK_NAME
from fleet.settings import masked
from fleet.store.tickets import LANES

_GATE_POLL_S = 0.1


class ChunkRunner(Protocol):
    def wants_more(self) -> bool: ...

    def run(self, chunk: int, epoch: int, on_submitted: Callable[[], None]) -> str: ...

    def terminate(self, chunk: int) -> None: ...

    def drain(self) -> None: ...


def _lists(queue: str) -> list[str]:
    """Each lane is a list of JSON messages."""
    return [f"{queue}{Channel.sep}{lane}" if lane else queue for lane in range(LANES)]


def lane_lengths(redis: Redis, queue: str) -> list[int]:
    with redis.pipeline(transaction=False) as pipeline:
        for name in _lists(queue):
            pipeline.llen(name)
        return list(pipeline.execute())


def has_urgent_tickets(redis: Redis, queues: tuple[str, ...]) -> bool:
    return bool(redis.exists(*(_lists(queue)[0] for queue in queues)))


def waiting_tickets(redis: Redis, queue: str) -> list[tuple[int, int]]:
    """The (chunk, epoch) of each ticket in the queue."""
    messages = [message for name in _lists(queue) for message in redis.lrange(name, 0, -1)]
    ids = [json.loads(message)["headers"]["id"].split("-") for message in messages]
    return [(int(chunk), int(epoch)) for _, chunk, epoch in ids]


def request_stop() -> None:
    """Begin a warm shutdown. Safe from any thread and from a signal handler."""
    state.should_stop = EX_OK  # type: ignore[assignment]


def consume(
    app: Celery, name: str, queues: list[str], threads: int, runner: ChunkRunner, figures: Callable[[], dict[str, Any]]
) -> None:
    """Run a Celery worker until it is asked to stop. Each task holds a thread until its chunk ends.

    Flower shows `figures` on the worker's page.
    """
    submitted: set[str] = set()
    terminated: set[str] = set()
    lock = threading.Lock()
    bell, ringer = socket.socketpair()

    @app.task(name=TASK_NAME, bind=True, shared=False)
    def run_chunk(task: Any, chunk: int, epoch: int) -> str:
        task_id = task.request.id

        def on_submitted() -> None:
            with lock:
                submitted.add(task_id)
            with suppress(BlockingIOError):
                ringer.send(b"!", socket.MSG_DONTWAIT)

        try:
            summary = runner.run(chunk, epoch, on_submitted)
            if task_id in terminated:
                raise Ignore  # Or Flower would turn the revoked task into a success.
            return summary
        finally:
            with lock:
                submitted.discard(task_id)
                terminated.discard(task_id)

    def on_revoked(request: Any, **details: Any) -> None:
        if details["terminated"]:
            terminated.add(request.id)
            runner.terminate(request.args[0])

    def gate_is_open() -> bool:
        """A ticket that was received counts as demand met, although the engine has not seen its jobs yet."""
        with lock:
            return all(request.id in submitted for request in tuple(state.reserved_requests)) and runner.wants_more()

    class Gate(bootsteps.StartStopStep):
        """Takes a ticket from Redis only when the engine wants more. It is set anew on each connection."""

        requires = ("celery.worker.consumer.tasks:Tasks",)

        def start(self, consumer: Any) -> None:
            qos = consumer.task_consumer.channel.qos
            has_a_thread = qos.can_consume
            qos.can_consume = lambda: has_a_thread() and gate_is_open()
            # The event loop asks the gate only when something wakes it.
            consumer.hub.add_reader(bell, bell.recv, 4096)
            self._timer = consumer.timer.call_repeatedly(_GATE_POLL_S, lambda: None)

        def stop(self, consumer: Any) -> None:
            if timer := getattr(self, "_timer", None):
                timer.cancel()

    class Pool(TaskPool):
        def on_close(self) -> None:
            """Every warm shutdown passes here, Flower's too."""
            runner.drain()

        def terminate_job(self, pid: int, signal: Any = None) -> None:
            """A thread cannot be killed. `on_revoked` cancels the jobs instead."""

        def _get_info(self) -> Any:
            return {**figures(), **super()._get_info()}  # type: ignore[misc]

    class Controller(WorkController):
        """Unlike `app.Worker`, it leaves signals and logging alone."""

        def stats(self) -> Any:
            """kombu takes a socket's whole URL for its host, and Flower would show the password."""
            stats = super().stats()
            if broker := stats.get("broker"):
                broker["hostname"] = masked(broker["hostname"])
            return stats

    # Tickets that a stopping worker had taken come back through their leases.
    virtual.QoS.restore_at_shutdown = False
    signals.task_revoked.connect(on_revoked)
    app.steps["consumer"].add(Gate)
    setup_worker_optimizations(app, name)  # Without this, the pool's threads look for the task in another app.
    Controller(
        app, hostname=name, pool_cls=Pool, concurrency=threads, queues=queues, without_gossip=True, without_mingle=True
    ).start()
