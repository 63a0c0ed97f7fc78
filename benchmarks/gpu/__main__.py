"""Checks correctness, then times each case beside the card's roofline and transformers."""

import multiprocessing
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.gpu import logits, throughput
from benchmarks.gpu.cases import cases
from benchmarks.gpu.machine import Machine, prepare_environment, require_gpu

_TOTAL_S = 450  # With the start and the end, eight minutes.
_STAGE_S = 150


def main(smoke: Annotated[bool, typer.Option("--smoke", help="A tiny size, on the CPU.")] = False) -> None:
    if not smoke:
        require_gpu()
    prepare_environment(smoke)
    with tempfile.TemporaryDirectory() as scratch:
        _compare(Machine(smoke, Path(scratch)))


def _compare(machine: Machine) -> None:
    deadline = time.monotonic() + _TOTAL_S
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([logits.__name__, throughput.__name__])
    work = cases(machine.smoke)

    def run(label: str, stage: Callable[..., Any], *arguments: object, limit_s: float = _STAGE_S) -> Any:
        with context.Pool(1) as pool:
            try:
                return pool.apply_async(stage, (machine, *arguments)).get(min(limit_s, deadline - time.monotonic()))
            except multiprocessing.TimeoutError:
                print(f"{label}: did not end in time", flush=True)
            except Exception as error:
                print(f"{label}: FAILED: {error}", flush=True)
        return None

    if not (verdict := run("Correctness", logits.check, "Llama")) or not (peaks := run("Peaks", Machine.peaks)):
        raise typer.Exit(1)
    name = "the CPU" if machine.smoke else machine.card.name
    print(f"Correctness: {verdict.tokens} greedy tokens agree with transformers.")
    print(f"On {name}: {peaks.flops_s / 1e12:.2f} TFLOP/s, {peaks.bytes_s / 1e9:,.0f} GB/s.", flush=True)
    timed = 0
    for case in work:
        if timing := run(case.name, throughput.time_tokenmill, case):
            timed += 1
            print(throughput.describe_timing(machine, case, timing), flush=True)
    # The peer comes last, and shares the time that is left.
    for index, case in enumerate(work):
        label, limit_s = f"{case.name}, transformers", (deadline - time.monotonic()) / (len(work) - index)
        if speed := run(label, throughput.time_transformers, case, limit_s=limit_s):
            print(f"{label}: {speed:,.0f} tokens/s", flush=True)
    if timed < len(work):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
