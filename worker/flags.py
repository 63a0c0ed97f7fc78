"""The engine's settings as flags."""

from typing import Annotated, Any

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from fleet.errors import InputError
from fleet.flag_text import flag_text
from fleet.settings import Settings


def setting(name: str, description: str, *flags: str) -> Any:
    """A flag with a variable, through which it also reaches workers that another command starts."""
    return typer.Option(*flags, envvar=f"TOKENMILL_{name}", help=description)


Model = Annotated[str, typer.Option("--model", "-m", help="A Hugging Face id or a folder.")]
Device = Annotated[str | None, setting("DEVICE", "cpu, cuda:0 ...; by default the first free GPU, or the CPU.")]
Stages = Annotated[int, setting("STAGES", "Split the model's layers over so many devices.")]


def read_engine_settings(
    device: Device = None,
    stages: Stages = 1,
    revision: Annotated[str | None, setting("REVISION", "A branch, tag or commit on the Hub.")] = None,
    max_model_len: Annotated[int | None, setting("MAX_MODEL_LEN", "The context, in tokens.")] = None,
    chat_template: Annotated[str | None, setting("CHAT_TEMPLATE", "A Jinja file, or its text.")] = None,
    trust_remote_code: Annotated[
        bool, setting("TRUST_REMOTE_CODE", "Run the checkpoint's own code.", "--trust-remote-code")
    ] = False,
    dtype: Annotated[str | None, setting("DTYPE", "By default bfloat16 on a GPU, and float32 on a CPU.")] = None,
    quantize: Annotated[str | None, setting("QUANTIZE", "int8 on a CPU, fp8 on a GPU. Faster, and less exact.")] = None,
    kv_cache: Annotated[str | None, setting("KV_CACHE", "Memory for the KV cache, such as 2GiB.")] = None,
    gpu_memory_fraction: Annotated[float | None, setting("GPU_MEMORY_FRACTION", "Of the GPU; 0.9 by default.")] = None,
    max_sequences: Annotated[int | None, setting("MAX_SEQUENCES", "Sequences in the batch.")] = None,
    step_tokens: Annotated[int | None, setting("STEP_TOKENS", "Tokens in one forward pass.")] = None,
    threads: Annotated[int | None, setting("THREADS", "CPU threads; by default one a core.")] = None,
    kernels: Annotated[str | None, setting("KERNELS", "tuned, or reference for plain torch.")] = None,
    graphs: Annotated[bool | None, setting("GRAPHS", "On by default on a GPU.", "--graphs/--no-graphs")] = None,
    speculate: Annotated[
        bool | None, setting("SPECULATE", "Guess repeated text. On by default on a CPU.", "--speculate/--no-speculate")
    ] = None,
) -> dict[str, Any]:
    """Keywords for `Engine`."""
    chosen = {
        "device": device,
        "stages": stages,
        "revision": revision or None,
        "max_model_len": max_model_len,
        "chat_template": _template(chat_template) if chat_template else None,
        "trust_remote_code": trust_remote_code,
        "dtype": dtype,
        "kv_cache_bytes": None if kv_cache is None else _size(kv_cache),
        "gpu_memory_fraction": gpu_memory_fraction,
        "max_sequences": max_sequences,
        "step_tokens": step_tokens,
        "threads": threads,
        "kernels": kernels,
        "graphs": graphs,
        "quantize": quantize or None,
        "speculate": speculate,
        "kernel_cache": str(Settings.from_environment().kernel_cache),
    }
    return {name: value for name, value in chosen.items() if value is not None}


def _template(value: str) -> str:
    is_jinja = "{{" in value or "{%" in value
    return value if is_jinja else flag_text("--chat-template", f"@{value.removeprefix('@')}")


def _size(text: str) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        raise InputError(f"--kv-cache must be a size such as 512MiB or 2GB; got {text!r}.") from None
