"""The `worker` command."""

import logging
import os
import signal
import sys
import threading
from contextlib import nullcontext
from typing import Annotated, Any

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from fleet.connection import connect
from fleet.errors import InputError
from fleet.settings import Settings, model_name
from fleet.terminal import new_app, run_app
from worker.devices import free_device, list_devices

app = new_app("Generate for the fleet.")


def _setting(name: str, description: str, **more: Any) -> Any:
    """A flag with a variable, through which it also reaches workers that another command starts."""
    return typer.Option(envvar=f"TOKENMILL_{name}", help=description, **more)


Device = Annotated[str | None, _setting("DEVICE", "cpu, cuda:0 ...; by default the first free GPU, or the CPU.")]


@app.command()
def start(
    model: Annotated[str, typer.Option("--model", "-m", help="A Hugging Face id or a folder.")],
    device: Device = None,
    dtype: Annotated[str | None, _setting("DTYPE", "By default bfloat16 on a GPU, and float32 on a CPU.")] = None,
    kv_cache: Annotated[str | None, _setting("KV_CACHE", "Memory for the KV cache, such as 2GiB.")] = None,
    max_sequences: Annotated[int | None, _setting("MAX_SEQUENCES", "Sequences in the batch.", min=1)] = None,
    step_tokens: Annotated[int | None, _setting("STEP_TOKENS", "Tokens in one forward pass.", min=1)] = None,
    threads: Annotated[int | None, _setting("THREADS", "CPU threads; by default one a core.", min=1)] = None,
    kernels: Annotated[str | None, _setting("KERNELS", "tuned, or reference for plain torch.")] = None,
    stop_with_stdin: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Run one worker in the foreground. Ctrl-C or SIGTERM saves its unfinished jobs for the next."""
    if stop_with_stdin:
        threading.Thread(target=_stop_when_stdin_closes, daemon=True).start()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("worker").setLevel(logging.INFO)
    chosen = {
        "dtype": dtype,
        "kv_cache_bytes": None if kv_cache is None else _size(kv_cache),
        "max_sequences": max_sequences,
        "step_tokens": step_tokens,
        "threads": threads,
        "kernels": kernels,
    }
    settings = Settings.from_environment()
    with connect(settings) as fleet:
        from worker.service import Service  # Slow to import, and not needed by --help or `devices`.

        with nullcontext(device) if device else free_device(settings.cache) as chosen["device"]:
            Service(fleet, model_name(model)).run({k: v for k, v in chosen.items() if v is not None})


@app.command()
def devices(device: Device = None) -> None:
    """List the devices on which `fleet up` would start a worker."""
    print("\n".join([device] if device else list_devices()))


def _size(text: str) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        raise InputError(f"--kv-cache must be a size such as 512MiB or 2GB; got {text!r}.") from None


def _stop_when_stdin_closes() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    run_app(app, "worker")
