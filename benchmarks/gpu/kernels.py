"""Every kernel against the reference, by itself and under NVIDIA's compute-sanitizer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks import kernel_checks as checks
from benchmarks.gpu.machine import Machine
from benchmarks.gpu.tasks import SkippedError
from engine.kernels.gpu.kernels import TritonKernels
from engine.kernels.gpu.tiles import read_tiles
from engine.kernels.inputs import SPAN_TOKENS
from engine.model.paged.prefixes import LEAST_SHARERS

_OTHERS = "norm, activation, sampling and fp8"
_HEADS: dict[str, checks.Heads] = {
    "attention with heads of 128": (14, 2, 128, 128),
    "attention with heads of 80": (4, 4, 80, 80),
    "attention with heads of 64": (32, 8, 64, 64),
    "attention with heads of 256": (8, 4, 256, 256),
}
_SMOKE_HEADS: dict[str, checks.Heads] = {"attention with heads of 16": (2, 1, 16, 16)}
_UNSUPPORTED = "Device not supported"  # what the sanitizer says in some sandboxes


def check_names(machine: Machine) -> list[str]:
    return [_OTHERS, *(_SMOKE_HEADS if machine.smoke else _HEADS)]


def sanitized_names(machine: Machine) -> list[str]:
    """Heads that are loaded with a mask and without are the two kinds that address memory differently."""
    return check_names(machine)[: 1 if machine.smoke else 3]


def check(machine: Machine, name: str) -> None:
    if name == _OTHERS:
        _check_others(machine)
    else:
        _check_attention(machine, (_HEADS | _SMOKE_HEADS)[name])


def _check_attention(machine: Machine, heads: checks.Heads) -> None:
    """With RoPE and the cache write. Without multiprocessors to fill, the kernels never split a sequence's keys."""
    whole = TritonKernels(0, read_tiles(machine.card))
    every_kernels = [machine.kernels()] if machine.smoke else [machine.kernels(), whole]
    extras = checks.EXTRAS[:1] if machine.smoke else [*checks.EXTRAS, {"window": 200}]
    sharers = LEAST_SHARERS if machine.smoke else SPAN_TOKENS + 6
    for extra in extras:
        for kernels in every_kernels:
            checks.check_attention(kernels, heads, extra, machine.dtype, machine.device)
            checks.check_long_sequence(kernels, heads, extra, machine.dtype, machine.device)
            checks.check_shared_prefix(kernels, heads, extra, sharers, machine.dtype, machine.device)
        print(f"With {extra or 'no options'}, it equals the reference in {machine.dtype}.")


def _check_others(machine: Machine) -> None:
    for width in (75,) if machine.smoke else (128, 4096, 5000):
        checks.check_rows(machine.kernels(), width, machine.dtype, machine.device)
    print(f"The norm and the activation equal the reference in {machine.dtype}.")
    draws, vocab_size = (8, 300) if machine.smoke else (200, 128256)
    for dtype in (machine.dtype, torch.float32):
        checks.check_sampling(machine.kernels(), draws, vocab_size, dtype, machine.device)
        print(f"From logits in {dtype}, {draws} samples equal the reference's.")
    if machine.has_fp8:
        dtype = torch.float32 if machine.smoke else machine.dtype  # The check's values are too large for float16.
        checks.check_fp8(machine.kernels(quantize=True), 48 if machine.smoke else 5120, dtype, machine.device)
        print("The fp8 product is as close as its format allows.")


def check_under_sanitizer(machine: Machine, name: str) -> None:
    """A smoke test has no CUDA to sanitize, so it runs the same command by itself."""
    command = [sys.executable, "-m", __name__, name, machine.device]
    if not machine.smoke:
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
        sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
        if not sanitizer:
            raise SkippedError("compute-sanitizer is not installed.")
        options = ["--tool=memcheck", "--error-exitcode=1", "--report-api-errors=no", "--print-limit=5"]
        command = [sanitizer, *options, *command]
    # With torch's pool of memory, a stray access would land in another tensor and pass.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False)
    if _UNSUPPORTED in done.stdout:
        raise SkippedError("compute-sanitizer does not support this device.")
    print(done.stdout, end="")
    done.check_returncode()


if __name__ == "__main__":
    check(Machine(smoke=sys.argv[2] == "cpu", scratch=Path()), sys.argv[1])
