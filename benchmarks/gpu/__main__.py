"""Checks correctness, then times each case beside the card's roofline and transformers."""

import multiprocessing
import os
import time
from collections.abc import Callable
from typing import Annotated, Any

import torch
import typer

from benchmarks.gpu import stages
from benchmarks.gpu.cases import cases
from benchmarks.roofline import roofline_s

_TOTAL_S = 450  # With the start and the end, eight minutes.
_STAGE_S = 150


def main(smoke: Annotated[bool, typer.Option("--smoke", help="A tiny size, on the CPU.")] = False) -> None:
    if not (smoke or torch.cuda.is_available()):
        raise SystemExit("There is no GPU here. --smoke runs the same code at a tiny size on the CPU.")
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRITON_INTERPRET": str(int(smoke))}
    deadline = time.monotonic() + _TOTAL_S
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([stages.__name__])
    machine, work = stages.Machine(smoke), cases(smoke)

    def run(label: str, stage: Callable[..., Any], *arguments: object, limit_s: float = _STAGE_S) -> Any:
        with context.Pool(1) as pool:
            try:
                return pool.apply_async(stage, (machine, *arguments)).get(min(limit_s, deadline - time.monotonic()))
            except multiprocessing.TimeoutError:
                print(f"{label}: did not end in time", flush=True)
            except Exception as error:
                print(f"{label}: FAILED: {error}", flush=True)
        return None

    if not (checked := run("Correctness", stages.check, work[0])) or not (card := run("Peaks", stages.peaks)):
        raise typer.Exit(1)
    name, peaks = card
    print(f"Correctness: {checked} greedy tokens agree with transformers.")
    print(f"On {name}: {peaks.flops_s / 1e12:.2f} TFLOP/s, {peaks.bytes_s / 1e9:,.0f} GB/s.", flush=True)
    speeds = {}
    for case in work:
        if timing := run(case.name, stages.time_tokenmill, case):
            speeds[case.name] = case.output_tokens / timing.seconds
            share = roofline_s(case, machine.dtype.itemsize, peaks) / timing.seconds
            print(
                f"{case.name}: {speeds[case.name]:,.0f} tokens/s, {share:.0%} of the roofline (target on an H100:"
                f" {case.target}); {timing.graph_share:.0%} of steps in a graph, {timing.preemptions} preemptions,"
                f" warm-up {timing.warm_up_s:.0f} s",
                flush=True,
            )
    # The peer comes last, and shares the time that is left.
    for index, case in enumerate(work):
        label, limit_s = f"{case.name}, transformers", (deadline - time.monotonic()) / (len(work) - index)
        if speed := run(label, stages.time_transformers, case, limit_s=limit_s):
            print(f"{label}: {speed:,.0f} tokens/s", flush=True)
    if len(speeds) < len(work):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
