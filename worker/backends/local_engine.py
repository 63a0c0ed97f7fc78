"""Starting an engine, with its errors as the commands report them."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from engine.api import Engine
from engine.errors import EngineError, ModelError
from fleet.errors import InputError, UnavailableError

log = logging.getLogger(__name__)


@contextmanager
def engine_errors() -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        raise (InputError if isinstance(error, ModelError) else UnavailableError)(str(error)) from error


def load_engine(model: str, settings: dict[str, Any]) -> Engine:
    log.info("Loading %s.", settings.get("weights") or model)
    started = time.monotonic()
    with engine_errors():
        engine = Engine(model, **settings)
    info = engine.info
    log.info(
        f"Loaded in {time.monotonic() - started:.1f} s, {info.warm_up_s:.1f} s of it warm-up: {info.device},"
        f" {info.precision}, {info.kernels} kernels{' in graphs' if info.graphs else ''},"
        f" {info.cache_blocks} blocks of KV cache, a context of {info.context_tokens} tokens."
    )
    if len(info.stage_weights) > 1:
        log.info("Its stages hold %s parameters.", ", ".join(f"{count:,}" for count in info.stage_weights))
    log.info("It runs on the %s path, because %s.", info.path, info.path_reason)
    return engine
