"""A load from safetensors at real size, and the memory that it leaves for the KV cache."""

import json
import time
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.gpu.cases import cases
from benchmarks.gpu.machine import Machine
from benchmarks.gpu.tasks import SkippedError
from benchmarks.synthetic import save_shape
from engine.config import BLOCK_TOKENS, EngineConfig
from engine.model.loading.checkpoint import Checkpoint

_GIB = 2**30
_OVER = 0.01  # of the card, for what the driver allocates as kernels first run
_UNUSED = 0.1


@dataclass(frozen=True, slots=True)
class Memory:
    """Of a card, in bytes."""

    total: int
    allowed: float
    peak: int
    """The most that was in use, from the start of the load to the end of a full batch."""
    held: int
    """What torch holds after that batch."""
    cache: int
    unquantised_weights: int

    def faults(self, quantised: bool) -> list[str]:
        found = []
        if self.peak > self.allowed + _OVER * self.total:
            found.append("The engine took more than its share of the card.")
        if self.peak < self.allowed - _UNUSED * self.total:
            found.append("The KV cache did not get the rest of the engine's share.")
        if quantised and self.held - self.cache >= self.unquantised_weights:
            found.append("Quantising freed no memory for the KV cache.")
        return found


def _folder(machine: Machine) -> Path:
    return machine.scratch / "checkpoint"


def write_checkpoint(machine: Machine) -> None:
    """Random weights in the largest case's shape. There is a file for each layer, so that little memory is needed."""
    case = cases(machine.smoke)[-1]
    folder = _folder(machine)
    outline = Checkpoint(EngineConfig(save_shape(folder, case.config))).outline()

    def invent(size: torch.Size) -> torch.Tensor:
        if len(size) == 1:
            return torch.ones(size, dtype=machine.dtype)
        return torch.empty(size, dtype=machine.dtype, device=machine.device).normal_(std=0.02).cpu()

    files: dict[str, str] = {}
    layers = groupby(outline.named_parameters(), key=lambda named: named[0].split(".")[:3])
    for number, (_, parameters) in enumerate(layers):
        tensors = {name: invent(parameter.shape) for name, parameter in parameters}
        file_name = f"model-{number:05}.safetensors"
        save_file(tensors, folder / file_name, {"format": "pt"})
        files |= dict.fromkeys(tensors, file_name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    print(f"The shape of {case.name} takes {size / _GIB:.1f} GiB of safetensors.")


def check(machine: Machine, quantize: str | None) -> None:
    if quantize == "fp8" and not machine.has_fp8:
        raise SkippedError("This machine has no fp8 product.")
    config = cases(machine.smoke)[-1].config
    started = time.monotonic()
    with machine.engine(str(_folder(machine)), in_process=True, quantize=quantize) as engine:
        info = engine.info
        cache_tokens = info.cache_blocks * BLOCK_TOKENS
        token_items = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
        cache_bytes = cache_tokens * token_items * machine.dtype.itemsize
        print(f"It loaded in {time.monotonic() - started:.0f} s, of which {info.warm_up_s:.0f} s were the warm-up.")
        print(f"The KV cache has {cache_bytes / _GIB:.1f} GiB, for {cache_tokens:,} tokens.")
        engine.submit([7] * (info.step_tokens - 4), n=info.max_sequences, max_tokens=3, logprobs=True).result()
        if machine.smoke:
            return
        free, total = torch.cuda.mem_get_info()
        held = torch.cuda.memory_reserved()
    memory = Memory(
        total=total,
        allowed=engine.config.gpu_memory_fraction * total,
        peak=total - free - held + torch.cuda.max_memory_reserved(),
        held=held,
        cache=cache_bytes,
        unquantised_weights=sum(info.stage_weights) * machine.dtype.itemsize,
    )
    print(f"Weights, graphs and activations hold {(held - cache_bytes) / _GIB:.1f} GiB.")
    print(f"At most {memory.peak / _GIB:.1f} GiB were in use, and {memory.allowed / _GIB:.1f} are allowed.")
    if faults := memory.faults(quantised=bool(quantize)):
        raise RuntimeError(" ".join(faults))
