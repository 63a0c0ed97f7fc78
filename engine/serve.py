"""The step loop's end of the link: load the model, then run steps. Also the loop's process."""

import gc
import os
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection

from engine.config import EngineConfig
from engine.core.loop import run_loop
from engine.core.messages import Refusal
from engine.core.scheduler import Scheduler
from engine.errors import EngineError, ModelError
from engine.executor.base import Executor
from engine.executor.factory import start_executor


def _serve_weights(
    executor: Executor, config: EngineConfig, front: Connection, own_process: bool
) -> EngineConfig | None:
    """Serve until the front closes, or names other weights that pass the check. Return the settings with those."""
    runner, info = executor.load(config)
    if own_process:
        gc.freeze()  # A sweep over torch and the model would stall the device for many steps.
    front.send(info)
    limits = info.cache_blocks, info.max_sequences, info.step_tokens
    scheduler = Scheduler(
        *limits, paged=info.path == "paged", free_rows=info.free_rows, micro_batches=executor.micro_batches
    )
    while reload := run_loop(scheduler, runner, front, config.depth):
        try:
            executor.check(changed := replace(config, weights=reload.weights))
        except ModelError as error:
            front.send(Refusal(str(error)))
        else:
            if own_process:
                gc.unfreeze()  # Or the old weights would stay.
            return changed
    return None


def serve(front: Connection, own_process: bool = False) -> None:
    with front, suppress(EOFError, ConnectionError):
        try:
            config = front.recv()
            executor = start_executor(config)
            while config:
                config = _serve_weights(executor, config, front, own_process)
        except (EOFError, ConnectionError):
            raise
        except EngineError as error:
            front.send(error)
        except Exception as error:
            traceback.print_exc()
            front.send(EngineError(f"The engine's step loop failed: {type(error).__name__}: {error}"))


def _exit_with_parent() -> None:
    """The parent holds the other end of stdin, so this works however it dies, and whatever the loop does."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    serve(Connection(int(sys.argv[1])), own_process=True)
