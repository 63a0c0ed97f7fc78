"""`fleet reload`."""

import time
from typing import Annotated

import typer

from fleet.command_line.terminal import say
from fleet.connection import connect
from fleet.errors import InputError, UnavailableError
from fleet.settings import Settings, model_name
from fleet.store.database import Database
from fleet.store.reloads import add_reload, read_reload
from fleet.store.workers import Worker, live_workers, served_models

_POLL_S = 0.25


def reload(
    model: Annotated[str, typer.Argument(help="As the workers were started with it.")],
    weights: Annotated[str, typer.Option(help="A checkpoint of the same shape: a folder, or a Hugging Face id.")],
) -> None:
    """Change a model's weights on every worker, and print their revision. Running jobs finish with the old ones."""
    model, weights = model_name(model), model_name(weights)
    with connect(Settings.from_environment(), with_redis=False) as fleet:
        served = served_models(fleet.db)
        if served and model not in served:
            raise InputError(f"No worker serves {model}; they serve {' and '.join(served)}. Nothing was changed.")
        number = add_reload(fleet.db, model, weights).number
        if not served:
            say("No worker is running. The first to start will try these weights, and keep the old ones if they fail.")
            return
        say("The workers finish their running jobs, and then load the weights. Ctrl-C does not stop them.")
        with fleet.db.patiently():
            print(_await_workers(fleet.db, model, number))


def _await_workers(db: Database, model: str, number: int) -> str:
    def has_answered(worker: Worker) -> bool:
        return worker.tried >= number and worker.state in ("ready", "unfit")

    while True:
        workers = live_workers(db, model)
        verdict = read_reload(db, model, number)
        if verdict.refusal:
            raise InputError(f"The old weights go on serving. {verdict.refusal}")
        if not workers:
            raise UnavailableError("The workers have gone. The next to start will take these weights.")
        is_decided = not verdict.on_trial or any(worker.tried > number for worker in workers)
        if is_decided and all(map(has_answered, workers)):
            break
        time.sleep(_POLL_S)
    if unfit := [f"\n  {worker.name}: {worker.trouble}" for worker in workers if worker.state == "unfit"]:
        raise UnavailableError(f"These workers take no work until they can load the new weights:{''.join(unfit)}")
    if not verdict.revision or any(worker.revision != verdict.revision for worker in workers):
        raise InputError("A later reload has replaced this one.")
    say("Every worker serves the new weights.")
    return verdict.revision
