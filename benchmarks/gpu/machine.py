"""The card that is being checked, or the CPU that stands in for it."""

import json
import os
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
import triton
from triton.testing import do_bench_cudagraph

from benchmarks.roofline import Peaks, measure_peaks
from engine.api import Engine
from engine.config import EngineConfig
from engine.gpus import find_gpus
from engine.kernels.gpu.kernels import TritonKernels
from engine.kernels.gpu.tiles import Card, read_tiles
from engine.model.loading.device import choose_device, choose_dtype, describe_card
from engine.processes import allocator_defaults

_SMOKE_SETTINGS = {"dtype": "float16", "max_sequences": 4, "step_tokens": 32, "kv_cache_bytes": 1 << 20}


@dataclass(frozen=True, slots=True)
class Machine:
    """Under `smoke`, the CPU with Triton's interpreter stands in for the card, in float16 and at tiny sizes."""

    smoke: bool
    scratch: Path
    """A temporary folder, through which one task leaves files for another."""

    @property
    def device(self) -> str:
        return "cpu" if self.smoke else "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return torch.float16 if self.smoke else choose_dtype(EngineConfig(""), torch.device(self.device))

    @property
    def card(self) -> Card:
        return describe_card(torch.device(self.device))

    @property
    def has_fp8(self) -> bool:
        if self.smoke:
            return torch.__version__ >= "2.13"  # On a CPU, torch 2.11 has no product with a scale for each row.
        return self.card.capability >= 89

    def kernels(self, quantize: bool = False) -> TritonKernels:
        return TritonKernels(self.card.processors, read_tiles(self.card), quantize)

    def engine_settings(self, **settings: Any) -> dict[str, Any]:
        """On a card they are those that a user gets, but for `settings`."""
        if self.smoke:
            return {"device": "cpu", "kernels": "triton", "graphs": True, **_SMOKE_SETTINGS, **settings}
        return {"device": "cuda", **settings}

    def engine(self, folder: str, needs_graphs: bool = True, **settings: Any) -> Engine:
        """An engine on the Triton kernels. A fall to a slower path is an error."""
        engine = Engine(folder, **self.engine_settings(**settings))
        if engine.info.kernels != "triton" or (needs_graphs and not engine.info.graphs):
            engine.close()
            raise RuntimeError(" ".join([*engine.info.warnings, f"Its path is {engine.info.path}."]))
        return engine

    def seconds(self, work: Callable[[], object]) -> float:
        """The device's time for `work`. On a card it runs in a graph, as in the engine, so launches cost nothing."""
        if self.smoke:
            started = time.perf_counter()
            work()
            return time.perf_counter() - started
        torch.cuda.synchronize()  # The timer has a stream of its own, which does not wait for the inputs to be made.
        return float(do_bench_cudagraph(work, rep=3, return_mode="median")) / 1000

    def peaks(self) -> Peaks:
        """They are measured once, by the first task that asks."""
        path = self.scratch / "peaks.json"
        if not path.exists():
            peaks = measure_peaks(self.device, self.dtype, 128 if self.smoke else 8192)
            path.write_text(json.dumps(asdict(peaks)))
        return Peaks(**json.loads(path.read_text()))


def require_gpu() -> None:
    gpus = find_gpus()
    if not gpus.usable:
        cause = " ".join(gpus.problems) or "There is no GPU here."
        raise SystemExit(f"{cause} --smoke runs the same code at a tiny size on the CPU.")


def prepare_environment(smoke: bool) -> None:
    """For the processes that are started after this."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    os.environ["TRITON_INTERPRET"] = str(int(smoke))
    # Tasks are forked from a process that has imported transformers. A fork cannot use CUDA if its parent started it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    os.environ.update(allocator_defaults())


def describe(machine: Machine) -> None:
    print(f"torch {torch.__version__}, Triton {triton.__version__}, transformers {transformers.__version__}")
    for warning in choose_device(EngineConfig("", machine.device))[1]:
        print(warning)
    card = machine.card
    peaks = machine.peaks()
    print(f"{card.name}: sm_{card.capability}, {card.processors} multiprocessors, {os.cpu_count()} host cores")
    print(f"Peaks in {machine.dtype}: {peaks.flops_s / 1e12:.2f} TFLOP/s, {peaks.bytes_s / 1e9:,.0f} GB/s")
