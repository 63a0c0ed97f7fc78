"""Runs each contestant on each workload in turn, several times, and prints the medians."""

import os
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Annotated

import torch
import typer

from benchmarks.roofline import measure_peaks, roofline_s
from benchmarks.throughput.chart import draw_chart
from benchmarks.throughput.contestants import Setup, Timing, time_engine, time_fleet, time_peer
from benchmarks.throughput.peer import PEERS
from benchmarks.workloads import Case, made_up_workloads, read_workload, tokenised
from engine.kernels.disk_cache import use_kernel_cache
from fleet.settings import Settings, model_name

_FLEET, _ENGINE = "Tokenmill", "bare engine"
_PEAK_SIDE = 1024

Contestant = Callable[[Setup, Case], Timing]


def main(
    workloads: Annotated[list[Path] | None, typer.Argument(help="JSONL files; by default three are made up.")] = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rounds: int = 3,
    jobs: Annotated[int, typer.Option(help="Rows in the largest made-up workload.")] = 96,
    peers: Annotated[Path, typer.Option(help="A folder with an environment for each peer.")] = Path(".peers"),
    threads: int = len(os.sched_getaffinity(0)),
    quantize: Annotated[str | None, typer.Option(help="For Tokenmill alone.")] = None,
    chart: Annotated[Path | None, typer.Option(help="An SVG file to draw.")] = None,
) -> None:
    setup = Setup(model_name(model), threads, {"quantize": quantize} if quantize else {})
    rows = {path.stem: read_workload(path) for path in workloads or ()} or made_up_workloads(jobs)
    cases = tokenised(setup.model, rows)
    contestants: dict[str, Contestant] = {_FLEET: time_fleet, _ENGINE: time_engine}
    contestants |= {name: partial(time_peer, peers / name) for name in PEERS if (peers / name).exists()}
    use_kernel_cache(Settings.from_environment().kernel_cache)
    torch.set_num_threads(threads)
    timings: dict[tuple[str, str], list[Timing]] = defaultdict(list)
    shares: dict[str, list[float]] = defaultdict(list)
    for number in range(1, rounds + 1):
        for case in cases:
            peaks = measure_peaks("cpu", torch.float32, _PEAK_SIDE)
            print(f"Round {number}, {case.name}: {peaks.flops_s / 1e9:.0f} GFLOP/s, {peaks.bytes_s / 1e9:.0f} GB/s")
            for name, contestant in contestants.items():
                if (timing := contestant(setup, case)).tokens != case.output_tokens:
                    raise SystemExit(f"{name} generated {timing.tokens} tokens instead of {case.output_tokens}.")
                timings[case.name, name].append(timing)
                print(f"  {name}: {timing.tokens / timing.seconds:.1f} tokens/s", flush=True)
            shares[case.name].append(roofline_s(case, 4, peaks) / timings[case.name, _FLEET][-1].seconds)

    speeds: dict[str, dict[str, float]] = defaultdict(dict)
    print("\n| Workload | Contestant | Tokens/s | Tokenmill's ratio | Peak memory |\n|---|---|---|---|---|")
    for (workload, name), runs in timings.items():
        speeds[workload][name] = speed = median(run.tokens / run.seconds for run in runs)
        ratio, peak = speeds[workload][_FLEET] / speed, max(run.peak_bytes for run in runs)
        print(f"| {workload} | {name} | {speed:.0f} | {ratio:.2f} | {peak / 1e9:.1f} GB |")
    print("\nShare of the roofline:", ", ".join(f"{name} {median(each):.0%}" for name, each in shares.items()))
    if rivals := contestants.keys() & PEERS.keys():
        leads = [row[_FLEET] / max(row[name] for name in rivals) for row in speeds.values()]
        print(f"Against the fastest peer: {geometric_mean(leads):.2f}, as the geometric mean")
    if chart:
        draw_chart({name: {k: v for k, v in row.items() if k != _ENGINE} for name, row in speeds.items()}, chart)


if __name__ == "__main__":
    typer.run(main)
