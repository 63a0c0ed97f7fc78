"""Runs each contestant on each workload in turn, several times, and prints the medians."""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Annotated

import torch
import typer

from benchmarks.roofline import Peaks, measure_peaks, roofline_s
from benchmarks.throughput.chart import draw_chart
from benchmarks.throughput.contestants import Setup, Timing, running_peer, time_engine, time_fleet
from benchmarks.throughput.peer import PEERS
from benchmarks.workloads import Case, made_up_workloads, read_workload, tokenised
from engine.kernels.disk_cache import use_kernel_cache
from fleet.settings import Settings, model_name

_FLEET, _ENGINE = "Tokenmill", "bare engine"
_PEAK_SIDE = 1024

Contestant = Callable[[Case], Timing]
Timings = dict[tuple[str, str], list[Timing]]
"""By workload and contestant."""


def main(
    workloads: Annotated[list[Path] | None, typer.Argument(help="JSONL files; by default three are made up.")] = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rounds: int = 3,
    jobs: Annotated[int, typer.Option(help="Rows in the largest made-up workload.")] = 96,
    peers: Annotated[Path, typer.Option(help="A folder with an environment for each peer.")] = Path(".peers"),
    threads: int = len(os.sched_getaffinity(0)),
    quantize: Annotated[str | None, typer.Option(help="Also run the fleet with it.")] = None,
    engine: Annotated[bool, typer.Option(help="Also run the engine without the fleet.")] = True,
    chart: Annotated[Path | None, typer.Option(help="An SVG file to draw.")] = None,
) -> None:
    # Under ignore_eos a small model soon repeats itself, which would flatter speculation.
    setup = Setup(model_name(model), threads, {"speculate": False})
    rows = {path.stem: read_workload(path) for path in workloads or ()} or made_up_workloads(jobs)
    contestants: dict[str, Contestant] = {_FLEET: partial(time_fleet, setup)}
    if engine:
        contestants[_ENGINE] = partial(time_engine, setup)
    if quantize:
        contestants[quantize] = partial(time_fleet, replace(setup, settings=setup.settings | {"quantize": quantize}))
    use_kernel_cache(Settings.from_environment().kernel_cache)
    torch.set_num_threads(threads)
    with ExitStack() as stack:
        installed = [name for name in PEERS if (peers / name).exists()]
        contestants |= {name: stack.enter_context(running_peer(peers / name, setup)) for name in installed}
        timings, shares = _compete(contestants, tokenised(setup.model, rows), rounds)
    speeds = _report(timings, shares, installed)
    if chart:
        draw_chart({case: {name: row[name] for name in (_FLEET, *installed)} for case, row in speeds.items()}, chart)


def _compete(contestants: dict[str, Contestant], cases: list[Case], rounds: int) -> tuple[Timings, dict[str, float]]:
    """The timings, and the fleet's share of the roofline for each workload."""
    timings: Timings = defaultdict(list)
    best = Peaks(0, 0)  # A peak that was measured in a slow moment would flatter the share.
    for number in range(1, rounds + 1):
        for case in cases:
            peaks = measure_peaks("cpu", torch.float32, _PEAK_SIDE)
            best = Peaks(max(best.flops_s, peaks.flops_s), max(best.bytes_s, peaks.bytes_s))
            print(f"Round {number}, {case.name}: {peaks.flops_s / 1e9:.0f} GFLOP/s, {peaks.bytes_s / 1e9:.0f} GB/s")
            for name, contestant in contestants.items():
                if (timing := contestant(case)).tokens != case.output_tokens:
                    raise SystemExit(f"{name} generated {timing.tokens} tokens instead of {case.output_tokens}.")
                timings[case.name, name].append(timing)
                print(f"  {name}: {timing.tokens / timing.seconds:.1f} tokens/s", flush=True)
    seconds = {case.name: median(run.seconds for run in timings[case.name, _FLEET]) for case in cases}
    return timings, {case.name: roofline_s(case, 4, best) / seconds[case.name] for case in cases}


def _report(timings: Timings, shares: dict[str, float], rivals: list[str]) -> dict[str, dict[str, float]]:
    speeds: dict[str, dict[str, float]] = defaultdict(dict)
    print("\n| Workload | Contestant | Tokens/s | Tokenmill's ratio | Peak memory |\n|---|---|---|---|---|")
    for (workload, name), runs in timings.items():
        speeds[workload][name] = speed = median(run.tokens / run.seconds for run in runs)
        ratio, peak = speeds[workload][_FLEET] / speed, max(run.peak_bytes for run in runs)
        print(f"| {workload} | {name} | {speed:.0f} | {ratio:.2f} | {peak / 1e9:.1f} GB |")
    print("\nShare of the roofline:", ", ".join(f"{name} {share:.0%}" for name, share in shares.items()))
    if rivals:
        leads = [row[_FLEET] / max(row[name] for name in rivals) for row in speeds.values()]
        print(f"Against the fastest peer: {geometric_mean(leads):.2f}, as the geometric mean")
    return speeds


if __name__ == "__main__":
    typer.run(main)
