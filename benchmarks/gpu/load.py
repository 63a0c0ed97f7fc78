"""Measures how long an 8B model takes to load, and checks how the engine divides the GPU's memory.

It writes random weights as safetensors, loads them with and without fp8, and runs one full batch. The peak must stay
within `gpu_memory_fraction`, and the KV cache must get what is left.

    python -m benchmarks.gpu.check load
"""

import json
import time
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.gpu.cases import cases
from benchmarks.gpu.machine import Machine
from benchmarks.synthetic import kv_items_per_token, save_without_weights
from benchmarks.workloads import Case
from engine.config import BLOCK_TOKENS, EngineConfig
from engine.model.loading.checkpoint import Checkpoint

_GIB = 2**30
# These are shares of the GPU's memory. The excess allows for what the driver allocates when kernels first run.
_MAX_EXCESS = 0.01
_MAX_UNUSED = 0.1


@dataclass(frozen=True, slots=True)
class MemoryUse:
    """How an engine used the GPU's memory, in bytes."""

    total: int
    """All the memory that the GPU has."""
    allowed: float
    """The engine's share of it, by `gpu_memory_fraction`."""
    peak: int
    """The most that was in use, from the start of the load to the end of a full batch."""
    held: int
    """What torch holds after that batch."""
    cache: int
    """The size of the KV cache."""
    unquantised_weights: int
    """What the weights would take without quantisation."""

    def faults(self, quantised: bool) -> list[str]:
        found = []
        if self.peak > self.allowed + _MAX_EXCESS * self.total:
            found.append("The engine took more than its share of the card.")
        if self.peak < self.allowed - _MAX_UNUSED * self.total:
            found.append("The KV cache did not get the rest of the engine's share.")
        if quantised and self.held - self.cache >= self.unquantised_weights:
            found.append("Quantising freed no memory for the KV cache.")
        return found


def write_checkpoint(machine: Machine) -> None:
    """Write random weights for the largest model. Each layer has its own file, so that little memory is needed."""
    case = _largest_case(machine)
    folder = _checkpoint_folder(machine)
    model = save_without_weights(folder, case.config)
    empty_model = Checkpoint(EngineConfig(model)).outline()

    weight_map: dict[str, str] = {}
    layers = groupby(empty_model.named_parameters(), key=_layer_of)
    for number, (_, parameters) in enumerate(layers):
        tensors = {name: _random_weight(machine, parameter.shape) for name, parameter in parameters}
        file_name = f"model-{number:05}.safetensors"
        save_file(tensors, folder / file_name, metadata={"format": "pt"})
        weight_map.update(dict.fromkeys(tensors, file_name))
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    total_bytes = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    print(f"The shape of {case.name} takes {total_bytes / _GIB:.1f} GiB of safetensors.")


def check(machine: Machine, quantize: str | None) -> None:
    """Load the checkpoint that `write_checkpoint` left, run a full batch, and check the memory that was used."""
    if quantize == "fp8":
        machine.require_fp8()
    config = _largest_case(machine).config
    started = time.monotonic()
    with machine.engine(str(_checkpoint_folder(machine)), in_process=True, quantize=quantize) as engine:
        info = engine.info
        cache_tokens = info.cache_blocks * BLOCK_TOKENS
        cache_bytes = cache_tokens * kv_items_per_token(config) * machine.dtype.itemsize
        print(f"It loaded in {time.monotonic() - started:.0f} s, of which {info.warm_up_s:.0f} s were the warm-up.")
        print(f"The KV cache has {cache_bytes / _GIB:.1f} GiB, for {cache_tokens:,} tokens.")

        # This job needs the most memory: a full prefill step, and then a full batch with log-probabilities.
        long_prompt = [7] * (info.step_tokens - 4)
        engine.submit(long_prompt, n=info.max_sequences, max_tokens=3, logprobs=True).result()
        if machine.smoke:
            return
        free, total = torch.cuda.mem_get_info()
        held = torch.cuda.memory_reserved()

    used_outside_torch = total - free - held
    memory = MemoryUse(
        total=total,
        allowed=engine.config.gpu_memory_fraction * total,
        peak=used_outside_torch + torch.cuda.max_memory_reserved(),
        held=held,
        cache=cache_bytes,
        unquantised_weights=sum(info.stage_weights) * machine.dtype.itemsize,
    )
    print(f"Weights, graphs and activations hold {(held - cache_bytes) / _GIB:.1f} GiB.")
    print(f"At most {memory.peak / _GIB:.1f} GiB were in use, and {memory.allowed / _GIB:.1f} are allowed.")
    faults = memory.faults(quantised=bool(quantize))
    if faults:
        raise RuntimeError(" ".join(faults))


def _largest_case(machine: Machine) -> Case:
    return cases(machine.smoke)[-1]


def _checkpoint_folder(machine: Machine) -> Path:
    return machine.scratch / "checkpoint"


def _layer_of(named_parameter: tuple[str, Tensor]) -> list[str]:
    """Return the start of a parameter's name, such as ["model", "layers", "0"]."""
    name, _ = named_parameter
    return name.split(".")[:3]


def _random_weight(machine: Machine, size: torch.Size) -> Tensor:
    is_norm = len(size) == 1
    if is_norm:
        return torch.ones(size, dtype=machine.dtype)
    weight = torch.empty(size, dtype=machine.dtype, device=machine.device)
    return weight.normal_(std=0.02).cpu()
