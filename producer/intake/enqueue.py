"""Enqueueing: check a file, then store it as a run."""

import json
import re
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from fleet.connection import Fleet
from fleet.errors import InputError, UnavailableError
from fleet.queue import Queue
from fleet.settings import model_name
from fleet.store.intake import NewRun, store_run
from fleet.store.runs import PRIORITIES, Run
from fleet.store.workers import live_workers
from fleet.terminal import say
from producer.bars import bar
from producer.intake.batches import make_batches
from producer.intake.lines import read_lines
from producer.intake.rows import Recipe
from producer.intake.spool import Spool

_MOST_NAME_CHARACTERS = 200


@dataclass(frozen=True, slots=True)
class Order:
    """A file, and how to make a run of it."""

    path: Path
    recipe: Recipe
    model: str | None = None
    name: str | None = None
    seed: int | None = None
    timeout_s: float | None = None
    limit: int | None = None
    skip_invalid: bool = False
    priority: str | None = None
    deadline_s: float | None = None

    def __post_init__(self) -> None:
        name = self.name
        if name is not None and (":" in name or not name.isprintable() or not 0 < len(name) <= _MOST_NAME_CHARACTERS):
            raise InputError(f"A run's name has 1 to {_MOST_NAME_CHARACTERS} printable characters, and no colon.")


@contextmanager
def checked(order: Order) -> Iterator[Spool]:
    """The order's rows. This needs no server."""
    seed = secrets.randbits(53) if order.seed is None else order.seed
    with closing(Spool(order.recipe, seed, order.skip_invalid)) as spool:
        with bar(None) as show:
            spool.fill(islice(read_lines(order.path), order.limit), show)
        yield spool


def enqueue(fleet: Fleet, order: Order, spool: Spool) -> tuple[Run, bool]:
    """Return the run, and whether it is new: the same work again is the same run."""
    model = model_name(order.model or _model_of_rows(spool) or _model_of_workers(fleet))
    options = json.dumps(order.recipe.defaults.given(), sort_keys=True)
    digest = spool.digest.copy()
    digest.update(json.dumps([model, options, order.recipe.chat, order.seed]).encode())
    work = digest.hexdigest()
    stem = re.sub(r"[^\w.]+", "-", order.path.stem).strip("-")[:60] or "run"
    name = order.name or f"{stem}-{work[:8]}"
    priority = PRIORITIES.index(order.priority) if order.priority else None
    new = NewRun(
        name,
        bool(order.name),
        work,
        model,
        options,
        spool.seed,
        order.timeout_s,
        spool.total,
        priority,
        order.deadline_s,
    )
    workers = sum(worker.model == model for worker in live_workers(fleet.db))
    run, is_new = store_run(fleet.db, new, make_batches(spool, workers))
    try:
        Queue(fleet.db, fleet.redis_url, model).top_up()
    except UnavailableError as error:
        say(f"Warning: the run is stored, and workers will queue it themselves. {error}")
    return run, is_new


def _model_of_rows(spool: Spool) -> str | None:
    if len(spool.models) > 1:
        places = " and ".join(f"line {line} names {model!r}" for model, line in spool.models.items())
        raise InputError(f"A run has one model, but {places}. Choose one with -m, or split the file.")
    return next(iter(spool.models), None)


def _model_of_workers(fleet: Fleet) -> str:
    models = sorted({worker.model for worker in live_workers(fleet.db)})
    if len(models) != 1:
        cause = f"workers serve {' and '.join(models)}" if models else "no worker is running"
        raise InputError(f"No model is named, and {cause}. Name one with -m MODEL.")
    return models[0]
