"""The Celery side of the queue: its settings, and tickets as tasks."""

import ssl
from hashlib import blake2b
from itertools import groupby

from celery import Celery
from kombu.exceptions import OperationalError
from kombu.utils.url import parse_url

from fleet.queue.broker import SOCKET_TIMEOUT_S, redis_errors
from fleet.store.database import Database
from fleet.store.tickets import LANES, issue_tickets

TASK_NAME = "tokenmill.chunk"


def queue_name(model: str) -> str:
    """Celery splits a queue's name at commas, which a folder's name may hold."""
    readable = "".join(c if c.isalnum() else "-" for c in model.rsplit("/", 1)[-1])[:60]
    return f"tokenmill.{readable}.{blake2b(model.encode(), digest_size=4).hexdigest()}"


def own_queue(worker: str) -> str:
    return f"tokenmill.worker.{blake2b(worker.encode(), digest_size=8).hexdigest()}"


def _tls_options(redis_url: str) -> dict[str, object]:
    """Left to itself, kombu checks no certificate, and Flower reads no option from the URL."""
    return {"ssl_cert_reqs": ssl.CERT_REQUIRED, **parse_url(redis_url).get("ssl", {})}


def celery_app(redis_url: str) -> Celery:
    if redis_url.startswith("unix://"):  # kombu has its own spelling for a socket and its database.
        redis_url = redis_url.replace("unix", "redis+socket", 1).replace("?db=", "?virtual_host=")
    app = Celery("tokenmill", set_as_current=False, fixups=[])
    app.conf.update(
        # Unlike `broker_url`, these are not overridden by another application's CELERY_BROKER_URL.
        broker_url=redis_url,
        broker_read_url=redis_url,
        broker_write_url=redis_url,
        broker_use_ssl=redis_url.startswith("rediss://") and _tls_options(redis_url),
        accept_content=["json"],
        task_ignore_result=True,
        # Leases in Postgres bring lost work back. Redis's own redelivery cannot be renewed,
        # and with it a restart of Redis crashes a busy worker.
        broker_transport_options={
            "ack_emulation": False,
            "priority_steps": list(range(LANES)),
            "socket_timeout": SOCKET_TIMEOUT_S,
            "socket_connect_timeout": SOCKET_TIMEOUT_S,
        },
        task_acks_late=True,
        task_publish_retry=False,
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        worker_prefetch_multiplier=1,
        worker_enable_prefetch_count_reduction=False,
        worker_cancel_long_running_tasks_on_connection_loss=False,
        worker_send_task_events=True,
    )
    return app


def _ranges(numbers: tuple[int, ...]) -> str:
    runs = [[number for _, number in run] for _, run in groupby(enumerate(sorted(numbers)), lambda at: at[1] - at[0])]
    names = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
    return ", ".join(names if len(names) <= 5 else [*names[:3], "...", names[-1]])


class Queue:
    """One model's tickets."""

    def __init__(self, db: Database, redis_url: str, model: str) -> None:
        self.name = queue_name(model)
        self.app = celery_app(redis_url)
        self._db, self._redis_url, self._model = db, redis_url, model

    def top_up(self, waiting: list[tuple[int, int]] | None = None) -> None:
        """Tickets are committed before they are published, so one that is lost on the way only expires."""
        for ticket in issue_tickets(self._db, self._model, waiting):
            with redis_errors(self._redis_url, OperationalError):
                # An explicit exchange would be dropped after a flush. A worker ignores an id that
                # was once revoked, so the id holds the epoch.
                self.app.send_task(
                    TASK_NAME,
                    args=(ticket.chunk, ticket.epoch),
                    queue=own_queue(ticket.worker) if ticket.worker else self.name,
                    priority=ticket.lane,
                    task_id=f"chunk-{ticket.chunk}-{ticket.epoch}",
                    argsrepr=f"{ticket.run}: {len(ticket.numbers)} jobs, rows {_ranges(ticket.numbers)}",
                    ignore_result=True,
                )
