"""The `worker` command."""

import json
import os
import signal
import sys
import threading
from contextlib import nullcontext
from typing import Annotated

import typer

from engine.errors import RequestError
from engine.executor.torchrun import join_torchrun
from fleet.command_line.engine_flags import Device, EngineFlags, Model, Stages, setting
from fleet.command_line.flag_groups import with_flags
from fleet.command_line.terminal import examples, new_app, run_app
from fleet.connection import connect
from fleet.durations import parse_duration
from fleet.settings import Settings, model_name
from worker.backends.devices import free_devices, list_devices
from worker.backends.local_engine import engine_errors, load_engine
from worker.monitoring.logs import set_up_logs

app = new_app("Generate for the fleet.")


@app.command(epilog=examples("worker start -m MODEL --device cuda:1 --exit-when-idle 10m"))
@with_flags(EngineFlags)
def start(
    flags: EngineFlags,
    model: Model,
    grace: Annotated[str, setting("GRACE", "How long a stop may take to save unfinished jobs.")] = "25s",
    exit_when_idle: Annotated[str | None, setting("EXIT_WHEN_IDLE", "Stop after so long without work: 10m.")] = None,
    stall_timeout: Annotated[str | None, setting("STALL_TIMEOUT", "Restart an engine that makes no step.")] = None,
    metrics_address: Annotated[str, setting("METRICS_ADDRESS", "Of /metrics and /health.")] = "127.0.0.1",
    metrics_port: Annotated[int, setting("METRICS_PORT", "0 takes any; `fleet status --json` tells which.")] = 0,
    log_json: Annotated[bool, setting("LOG_JSON", "Log one JSON object a line.", "--log-json")] = False,
    verbose: Annotated[bool, setting("VERBOSE", "Also log the end of each chunk.", "--verbose")] = False,
    stop_with_stdin: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Run one worker in the foreground. Ctrl-C or SIGTERM saves its unfinished jobs for the next."""
    set_up_logs(log_json, verbose)
    engine_settings = flags.engine_settings()
    if stop_with_stdin:
        threading.Thread(target=_stop_when_stdin_closes, daemon=True).start()
    with engine_errors():
        under_torchrun = join_torchrun(flags.stages)
    settings = Settings.from_environment()
    from worker.service import Service, Timeouts  # Slow to import, and not needed by --help or `devices`.

    timeouts = Timeouts(parse_duration(grace) or 0, parse_duration(exit_when_idle), parse_duration(stall_timeout))
    model = model_name(model)
    with connect(settings) as fleet:
        named, stages = engine_settings.get("device"), engine_settings["stages"]
        with (
            nullcontext(named)
            if named or under_torchrun
            else free_devices(settings.cache, stages, flags.strict) as device
        ):
            Service(fleet, model, timeouts).run(
                lambda weights: load_engine(model, engine_settings | {"device": device, "weights": weights}),
                metrics_address,
                metrics_port,
            )


@app.command()
@with_flags(EngineFlags)
def warm(flags: EngineFlags, model: Model) -> None:
    """Fetch the model and compile its kernels into TOKENMILL_CACHE, then exit. This needs no server."""
    load_engine(model_name(model), flags.engine_settings()).close()


@app.command(hidden=True)
@with_flags(EngineFlags)
def measure(flags: EngineFlags, model: Model) -> None:
    """For `producer count`. Print the context, and for each request on stdin its tokens or its error, as JSON lines."""
    from engine.config import EngineConfig
    from engine.measure import Measure
    from fleet.protocol.jobs import Request

    with engine_errors():
        ruler = Measure(EngineConfig(model_name(model), **flags.engine_settings()))
    print(ruler.context_tokens)
    for line in sys.stdin.buffer:
        request = Request.loads(line.decode())
        try:
            print(json.dumps(ruler.tokens(request.prompt, request.options)))
        except RequestError as error:
            print(json.dumps({"code": error.code, "message": str(error)}))


@app.command()
def devices(device: Device = None, stages: Stages = 1) -> None:
    """List the devices on which `fleet up` would start a worker, a line for each worker."""
    found, size = [device] if device else list_devices(), max(1, stages)
    for first in range(0, max(1, len(found) - size + 1), size):
        print(",".join(found[first : first + size]))


def _stop_when_stdin_closes() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    set_up_logs()
    run_app(app, "worker", show_logs=False)
