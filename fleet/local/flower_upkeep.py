"""What Flower does not notice by itself: workers' new figures, and their deaths."""

import time
from typing import Any

from tornado.ioloop import PeriodicCallback

from fleet.errors import UnavailableError
from fleet.store.database import Database
from fleet.store.workers import LEASE_S, live_workers

_EVERY_S = 5
_LOST = "Its worker is gone. The jobs that have no result go back to the queue."


def keep_current(flower: Any, db: Database) -> None:
    async def tick() -> None:
        # A worker's page shows what was last asked. `update_workers` would put seven more questions to each.
        await flower.io_loop.run_in_executor(None, flower.inspector._inspect, "stats", None)
        try:
            workers = await flower.io_loop.run_in_executor(None, live_workers, db)
        except UnavailableError:
            return
        _fail_orphans(flower.events.state, {worker.name for worker in workers})

    PeriodicCallback(tick, _EVERY_S * 1000).start()


def _fail_orphans(state: Any, alive: set[str]) -> None:
    """If the worker was only paused, its task's success replaces this."""
    for task in list(state.tasks.values()):
        if task.state in ("RECEIVED", "STARTED") and task.worker and task.worker.hostname not in alive:
            # With an old time of receipt, the event is not taken for a sign of the worker's life.
            event = {"timestamp": time.time(), "local_received": time.time() - 2 * LEASE_S, "clock": task.clock}
            state.event(
                event | {"type": "task-failed", "uuid": task.uuid, "hostname": task.worker.hostname, "exception": _LOST}
            )
