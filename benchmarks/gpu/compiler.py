"""Compiles the kernels for a card that need not be here, and says what the compiler made of them.

    python -m benchmarks.gpu.compiler 80 89 90

It exits with 1 if a kernel spills registers or needs more shared memory than the card has,
or if attention does not use tensor cores or does not prefetch its keys and values.
"""

import re
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any
from unittest.mock import patch

import torch
import triton
import typer
from triton.backends.compiler import GPUTarget

from benchmarks.kernel_checks import sampling_batch
from engine.kernels.gpu import kernels as gpu
from engine.kernels.gpu.tiles import Card, TileTable, read_tiles
from engine.kernels.inputs import AttentionSpec, Rotary
from engine.model.layers.kv_cache import KvCache, PagedPass
from engine.model.paged.inputs import InputBuffer

# The most that one program can have, from the table of compute capabilities in NVIDIA's CUDA programming guide.
_SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
_PROCESSORS = 132


@dataclass(frozen=True, slots=True)
class Compiled:
    kernel: str
    variant: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    product: str
    """The instruction of its matrix products: wgmma, mma, or none."""
    prefetched_tiles: int
    """How many tiles of keys and of values are being loaded while one is computed."""

    def faults(self, capability: int) -> list[str]:
        found = []
        if self.spilled_bytes:
            found.append("it spills registers")
        if self.shared_bytes > _SHARED_KIB[capability] << 10:
            found.append("it needs more shared memory than the card has")
        if self.kernel == "attend" and capability >= 80:
            if self.product == "none":
                found.append("it does not use tensor cores")
            if not self.prefetched_tiles:
                found.append("it does not prefetch")
        return found


@dataclass(frozen=True, slots=True)
class _AbsentCard:
    """As much of a driver as Triton's own launcher needs to bind arguments and compile."""

    capability: int

    def get_current_device(self) -> int:
        return self.capability  # Triton keeps a compiler for each device.

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self.capability, 32)


def compile_launches(capability: int, work: Callable[[], object]) -> list[Compiled]:
    """Compile each kernel that `work` launches, and run none. Triton's interpreter must be off."""
    found: dict[str, Compiled] = {}

    def compile_launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        binary = kernel.warmup(*arguments, grid=grid, **constants)
        if binary.hash not in found:
            found[binary.hash] = _inspect(binary, constants)

    triton.runtime.driver.set_active(_AbsentCard(capability))
    with patch.object(gpu, "launch", compile_launch):
        work()
    return list(found.values())


def _inspect(binary: Any, constants: dict[str, Any]) -> Compiled:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name])
    ((registers, stack),) = re.findall(rb"REG:(\d+) STACK:(\d+)", usage)
    product = next((name for name in ("wgmma", "mma") if f"{name}." in binary.asm["ptx"]), "none")
    # Each turn of attention's loop starts three copies: keys, values and block numbers. It then waits for old ones.
    still_copying = re.findall(r"async_wait .*?\{num = (\d+)", binary.asm["ttgir"])
    prefetched = max(map(int, still_copying), default=0) // 3
    variant = [f"head {constants['KEY_WIDTH']}"] if "KEY_WIDTH" in constants else []
    variant += [name.lower() for name in ("PREFIX", "AFTER_PREFIX", "SPLIT", "SOFTCAP") if constants.get(name)]
    return Compiled(
        binary.name, ", ".join(variant), int(registers), int(stack), binary.metadata.shared, product, prefetched
    )


def launch_attention(tiles: TileTable, dtype: torch.dtype, heads: tuple[int, int, int], spec: AttentionSpec) -> None:
    """A thin batch and a full one. `heads` is (query heads, KV heads, head size)."""
    query_heads, kv_heads, head_size = heads
    cache = KvCache(gpu.TritonKernels(_PROCESSORS, tiles), 1)
    buffer = InputBuffer(1024, 8, 1024, True, torch.device("cpu"))
    for tokens in (8, 1024):
        angles = torch.zeros(tokens, head_size, dtype=dtype)
        projected = torch.zeros(tokens, query_heads + 2 * kv_heads, head_size, dtype=dtype)
        query, key, value = projected.split([query_heads, kv_heads, kv_heads], 1)
        PagedPass(cache, buffer.views(tokens).batch).attend(query, key, value, spec, Rotary(angles, angles))


def launch_every_kernel(capability: int, every_shape: bool) -> None:
    dtype = torch.bfloat16 if capability >= 80 else torch.float16
    zeros = partial(torch.zeros, dtype=dtype)
    tiles = read_tiles(Card("", capability, _PROCESSORS))
    shapes = [
        ((64, 8, 64), AttentionSpec(0.1, window=128, sinks=zeros(64))),  # gpt-oss
        ((32, 8, 128), AttentionSpec(0.1)),  # Llama 3.1 8B
        ((16, 8, 256), AttentionSpec(0.1, window=4096, softcap=50.0)),  # Gemma 2
    ]
    if every_shape:
        shapes += [
            ((32, 8, 64), AttentionSpec(0.1)),  # Llama 3.2 1B
            ((9, 3, 64), AttentionSpec(0.1)),  # SmolLM2 135M
            ((32, 32, 96), AttentionSpec(0.1, window=2047)),  # Phi-3
            ((28, 4, 128), AttentionSpec(0.1)),  # Qwen2.5 7B
            ((16, 8, 128), AttentionSpec(0.1)),  # Qwen3 0.6B
            ((32, 16, 128), AttentionSpec(0.1, window=4096, softcap=50.0)),  # Gemma 2 27B
            ((4, 1, 256), AttentionSpec(0.1, window=512)),  # Gemma 3 1B
            ((8, 4, 256), AttentionSpec(0.1, window=1024)),  # Gemma 3 4B
        ]
    for heads, spec in shapes:
        launch_attention(tiles, dtype, heads, spec)

    kernels = gpu.TritonKernels(_PROCESSORS, tiles, quantize=capability >= 89)
    kernels.rms_norm(zeros(8, 4096), zeros(4096), 1e-5, zeros(8, 4096))
    kernels.rms_norm(zeros(8, 128), zeros(128), 1e-5)
    kernels.gated_silu(zeros(8, 2 * 14336))
    for logits in (zeros(2, 128256), torch.zeros(2, 128256)):
        kernels.sample(logits, sampling_batch(torch.arange(2), 1.0, 20, 0.9))
    kernels.projection(zeros(16, 14336), None)


def main(
    capabilities: Annotated[list[int], typer.Argument(help="Compute capabilities, such as 90 for an H100.")],
    every_shape: Annotated[bool, typer.Option("--every-shape", help="Eleven models' heads instead of three.")] = False,
) -> None:
    if unknown := set(capabilities) - _SHARED_KIB.keys():
        raise typer.BadParameter(f"{min(unknown)} is not one of {', '.join(map(str, _SHARED_KIB))}.")
    print(f"Triton {triton.__version__}")
    failed = False
    for capability in capabilities:
        for each in compile_launches(capability, partial(launch_every_kernel, capability, every_shape)):
            faults = each.faults(capability)
            failed = failed or bool(faults)
            print(
                f"sm_{capability} {each.kernel:16} {each.variant:40} {each.registers:3} registers,"
                f" {each.spilled_bytes:4} bytes spilled, {each.shared_bytes >> 10:3} KiB shared,"
                f" product {each.product}, {each.prefetched_tiles} prefetched",
                *(f"FAILED: {fault}" for fault in faults),
                flush=True,
            )
    raise typer.Exit(int(failed))


if __name__ == "__main__":
    typer.run(main)
