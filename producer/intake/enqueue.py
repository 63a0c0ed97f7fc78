"""Enqueueing: check the rows, then store them as a run."""

import json
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager

from fleet.command_line.terminal import say
from fleet.connection import Fleet
from fleet.errors import InputError, UnavailableError
from fleet.queue.celery_queue import Queue
from fleet.settings import model_name
from fleet.store.database import Database
from fleet.store.intake import NewRun, store_run
from fleet.store.reloads import wanted_reload
from fleet.store.runs import PRIORITIES, StoredRun
from fleet.store.workers import live_workers, served_models
from producer.bars import bar
from producer.intake.batches import make_batches
from producer.intake.order import Order
from producer.intake.spool import Spool


@contextmanager
def checked(order: Order) -> Iterator[Spool]:
    """The order's rows. This needs no server."""
    with closing(Spool(order, secrets.randbits(53) if order.seed is None else order.seed)) as spool:
        with bar(None) as show:
            spool.fill(show)
        yield spool


def enqueue(fleet: Fleet, order: Order, spool: Spool) -> tuple[StoredRun, bool]:
    """Return the run, and whether it is new: the same work again is the same run."""
    model, recipe = model_name(order.model or spool.model() or model_of_workers(fleet.db)), order.recipe
    digest = spool.digest.copy()
    digest.update(
        json.dumps([model, json.dumps(recipe.defaults.given(), sort_keys=True), recipe.chat, order.seed]).encode()
    )
    if any(templates := [recipe.template, recipe.system, recipe.id_field]):
        digest.update(json.dumps(templates).encode())
    if reloads := wanted_reload(fleet.db, model).number:
        digest.update(f"reload {reloads}".encode())
    work = digest.hexdigest()
    new = NewRun(
        name=order.name or f"{order.source.stem}-{work[:8]}",
        named=bool(order.name),
        work=work,
        model=model,
        options=json.dumps(recipe.defaults.given()),
        seed=spool.seed,
        timeout_s=order.timeout_s,
        total=spool.total,
        priority=PRIORITIES.index(order.priority) if order.priority else None,
        deadline_s=order.deadline_s,
    )
    workers = len(live_workers(fleet.db, model))
    run, is_new = store_run(fleet.db, new, make_batches(spool, workers), order.source.name_lines)
    announce(fleet, run)
    return run, is_new


def announce(fleet: Fleet, run: StoredRun) -> None:
    """Publish the first tickets for work that has been stored."""
    try:
        Queue(fleet.db, fleet.redis_url, run.model).top_up()
    except UnavailableError as error:
        say(f"Warning: the run is stored, and workers will queue it themselves. {error}")


def model_of_workers(db: Database) -> str:
    models = served_models(db)
    if len(models) != 1:
        cause = f"workers serve {' and '.join(models)}" if models else "no worker is running"
        raise InputError(f"No model is named, and {cause}. Name one with -m MODEL.")
    return models[0]
