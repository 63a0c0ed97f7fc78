"""Telling Flower what it does not notice by itself: the workers' latest figures, and that a worker has died.

This is the only module that uses Flower's private parts.
"""

import time
from typing import Any

from tornado.ioloop import PeriodicCallback

from fleet.errors import UnavailableError
from fleet.store.database import Database
from fleet.store.workers import LEASE_S, live_workers

_REFRESH_MS = 5000
_WORKER_LOST = "Its worker is gone. The jobs that have no result go back to the queue."


def keep_flower_current(flower: Any, db: Database) -> None:
    """Refresh Flower every few seconds, for as long as its event loop runs."""

    async def refresh() -> None:
        # A worker's page shows the stats that Flower last asked for. Flower's public `update_workers` would put seven
        # more questions to each worker.
        await flower.io_loop.run_in_executor(None, flower.inspector._inspect, "stats", None)
        try:
            workers = await flower.io_loop.run_in_executor(None, live_workers, db)
        except UnavailableError:
            return
        _fail_tasks_of_dead_workers(flower.events.state, {worker.name for worker in workers})

    PeriodicCallback(refresh, _REFRESH_MS).start()


def _fail_tasks_of_dead_workers(state: Any, live_names: set[str]) -> None:
    """Such tasks would stay STARTED. If the worker was only frozen, its task's success replaces the failure."""
    for task in list(state.tasks.values()):
        is_unfinished = task.state in ("RECEIVED", "STARTED")
        if is_unfinished and task.worker and task.worker.hostname not in live_names:
            state.event(_failure_event(task))


def _failure_event(task: Any) -> dict[str, Any]:
    now = time.time()
    return {
        "type": "task-failed",
        "uuid": task.uuid,
        "hostname": task.worker.hostname,
        "exception": _WORKER_LOST,
        "clock": task.clock,
        "timestamp": now,
        # With an old time of receipt, Celery does not take the event for a sign that the worker is alive.
        "local_received": now - 2 * LEASE_S,
    }
