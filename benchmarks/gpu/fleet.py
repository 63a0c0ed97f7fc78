"""Measures output tokens/s on a GPU through the whole fleet, from enqueueing to the last stored result.

It starts its own Postgres, Redis, Flower and worker, so unlike the GPU check it needs a full install. The worker finds
the GPU as a user's would, and loads a checkpoint with random weights.

    python -m benchmarks.gpu.fleet [MODEL ...] [--smoke]
"""

import argparse
import tempfile
from pathlib import Path

import torch

from benchmarks.gpu.cases import cases
from benchmarks.gpu.machine import Machine, require_gpu
from benchmarks.gpu.random_checkpoint import save_random_checkpoint
from benchmarks.throughput.runners import Setup, time_fleet
from benchmarks.workloads import Case

_ANY_DEVICE = ""


def main() -> None:
    names = [case.name for case in cases(smoke=True)]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu.fleet", description="Measure output tokens/s on a GPU, through the whole fleet."
    )
    parser.add_argument("models", nargs="*", help=f"Run only the cases of these models: {', '.join(names)}.")
    parser.add_argument("--smoke", action="store_true", help="Run at a tiny size, on the CPU.")
    arguments = parser.parse_args()
    for name in arguments.models:
        if name not in names:
            parser.error(f"There is no case for {name!r}. The models are {', '.join(names)}.")
    if not arguments.smoke:
        require_gpu()
    for case in cases(arguments.smoke):
        if not arguments.models or case.name in arguments.models:
            tokens_per_s = _time_case(case, arguments.smoke)
            print(f"{case.name}: {tokens_per_s:,.0f} tokens/s through the fleet", flush=True)


def _time_case(case: Case, smoke: bool) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "model"
        save_random_checkpoint(Machine(smoke, Path(scratch)), case.config, folder)
        torch.cuda.empty_cache()  # Memory that this process kept would be missing from the worker's KV cache.
        device = "cpu" if smoke else _ANY_DEVICE
        timing = time_fleet(Setup(str(folder), torch.get_num_threads(), {"device": device}), case)
    if timing.tokens != case.output_tokens:
        raise RuntimeError(f"The fleet stored {timing.tokens} tokens instead of {case.output_tokens}.")
    return timing.tokens_per_s


if __name__ == "__main__":
    main()
