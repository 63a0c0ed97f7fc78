"""Measures the fleet's output tokens/s and peak memory on the CPU, beside the bare engine and its peers.

The peers are OpenVINO, vLLM and transformers. Each takes part if `--peers` holds a virtual environment with its name.
Every contestant runs every workload in turn, for several rounds, and the medians are printed as a table.

    python -m benchmarks.throughput [WORKLOAD.jsonl ...]
"""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Annotated

import torch
import typer

from benchmarks.roofline import Peaks, measure_peaks, roofline_s
from benchmarks.throughput.chart import Speeds, draw_chart
from benchmarks.throughput.peer import PEERS
from benchmarks.throughput.runners import Setup, Timing, running_peer, time_engine, time_fleet
from benchmarks.workloads import DEFAULT_MODEL, Case, made_up_workloads, read_workload, tokenise_workloads
from engine.kernels.disk_cache import use_kernel_cache
from fleet.settings import Settings, model_name

_FLEET = "Tokenmill"
_ENGINE = "bare engine"
_PEAK_MATRIX_SIZE = 1024

Contestant = Callable[[Case], Timing]


@dataclass(frozen=True, slots=True)
class Measurements:
    timings: dict[tuple[str, str], list[Timing]]
    """The timing of each round, by workload and contestant."""
    peaks: Peaks
    """The best of all rounds. A peak that was measured in a slow moment would flatter the share of the roofline."""

    def median_speeds(self) -> Speeds:
        speeds: Speeds = defaultdict(dict)
        for (workload, contestant), timings in self.timings.items():
            speeds[workload][contestant] = median(timing.tokens_per_s for timing in timings)
        return speeds

    def roofline_share(self, case: Case) -> float:
        """Return the fleet's speed as a share of the best that this processor allows."""
        fleet_s = median(timing.seconds for timing in self.timings[case.name, _FLEET])
        return roofline_s(case, torch.float32.itemsize, self.peaks) / fleet_s


def main(
    workloads: Annotated[list[Path] | None, typer.Argument(help="JSONL files; by default three are made up.")] = None,
    model: str = DEFAULT_MODEL,
    rounds: int = 3,
    jobs: Annotated[int, typer.Option(help="Rows in the largest made-up workload.")] = 96,
    peers: Annotated[Path, typer.Option(help="A folder with an environment for each peer.")] = Path(".peers"),
    threads: int = len(os.sched_getaffinity(0)),
    quantize: Annotated[str | None, typer.Option(help="Also run the fleet with this quantisation.")] = None,
    engine: Annotated[bool, typer.Option(help="Also run the engine without the fleet.")] = True,
    chart: Annotated[Path | None, typer.Option(help="An SVG file to draw.")] = None,
) -> None:
    # Under ignore_eos a small model soon repeats itself, which would flatter speculation.
    setup = Setup(model_name(model), threads, settings={"speculate": False})
    rows = {path.stem: read_workload(path) for path in workloads or ()}
    if not rows:
        rows = made_up_workloads(jobs)

    contestants: dict[str, Contestant] = {_FLEET: partial(time_fleet, setup)}
    if engine:
        contestants[_ENGINE] = partial(time_engine, setup)
    if quantize:
        quantised_setup = replace(setup, settings=setup.settings | {"quantize": quantize})
        contestants[quantize] = partial(time_fleet, quantised_setup)

    use_kernel_cache(Settings.from_environment().kernel_cache)
    torch.set_num_threads(threads)
    installed_peers = [name for name in PEERS if (peers / name).exists()]
    with ExitStack() as stack:
        for name in installed_peers:
            contestants[name] = stack.enter_context(running_peer(peers / name, setup))
        cases = tokenise_workloads(setup.model, rows)
        measurements = _run_rounds(contestants, cases, rounds)

    _print_report(measurements, cases, installed_peers)
    if chart:
        draw_chart(measurements.median_speeds(), [_FLEET, *installed_peers], chart)


def _run_rounds(contestants: dict[str, Contestant], cases: list[Case], rounds: int) -> Measurements:
    timings: dict[tuple[str, str], list[Timing]] = defaultdict(list)
    best_flops_per_s = 0.0
    best_bytes_per_s = 0.0
    for round_number in range(1, rounds + 1):
        for case in cases:
            peaks = measure_peaks("cpu", torch.float32, _PEAK_MATRIX_SIZE)
            best_flops_per_s = max(best_flops_per_s, peaks.flops_per_s)
            best_bytes_per_s = max(best_bytes_per_s, peaks.bytes_per_s)
            rates = f"{peaks.flops_per_s / 1e9:.0f} GFLOP/s, {peaks.bytes_per_s / 1e9:.0f} GB/s"
            print(f"Round {round_number}, {case.name}: {rates}")

            for name, contestant in contestants.items():
                timing = contestant(case)
                if timing.tokens != case.output_tokens:
                    raise SystemExit(f"{name} generated {timing.tokens} tokens instead of {case.output_tokens}.")
                timings[case.name, name].append(timing)
                print(f"  {name}: {timing.tokens_per_s:.1f} tokens/s", flush=True)
    return Measurements(timings, Peaks(best_flops_per_s, best_bytes_per_s))


def _print_report(measurements: Measurements, cases: list[Case], peers: list[str]) -> None:
    speeds = measurements.median_speeds()
    print("\n| Workload | Contestant | Tokens/s | Tokenmill's ratio | Peak memory |\n|---|---|---|---|---|")
    for (workload, contestant), timings in measurements.timings.items():
        speed = speeds[workload][contestant]
        ratio = speeds[workload][_FLEET] / speed
        peak_gb = max(timing.peak_bytes for timing in timings) / 1e9
        print(f"| {workload} | {contestant} | {speed:.0f} | {ratio:.2f} | {peak_gb:.1f} GB |")

    shares = [f"{case.name} {measurements.roofline_share(case):.0%}" for case in cases]
    print(f"\nShare of the roofline: {', '.join(shares)}")

    if peers:
        ratios = []
        for by_contestant in speeds.values():
            best_peer_speed = max(by_contestant[peer] for peer in peers)
            ratios.append(by_contestant[_FLEET] / best_peer_speed)
        print(f"Against the fastest peer: {geometric_mean(ratios):.2f}, as the geometric mean")


if __name__ == "__main__":
    typer.run(main)
