"""Prints the throughput benchmark's tables and draws its chart, from the results files of one or more runs.

python -m benchmarks.throughput.report RESULTS.jsonl ... [--chart FILE.svg]
"""

from collections import Counter
from pathlib import Path
from statistics import geometric_mean, median
from typing import Annotated

import typer

from benchmarks.throughput.chart import draw_chart
from benchmarks.throughput.contestants import CONTESTANTS, FLEET, GROUPS
from benchmarks.throughput.ratios import Ratios, compare
from benchmarks.throughput.results import Measurement, median_speeds, read_measurements, workload_names

_FLOAT32_FLEET = f"{FLEET}-float32"


def report(
    results: Annotated[list[Path], typer.Argument(exists=True, dir_okay=False, help="Results files.")],
    chart: Annotated[Path | None, typer.Option(help="An SVG file to draw.")] = None,
) -> None:
    measurements = read_measurements(results)
    workloads = workload_names(measurements)
    print(f"\n{measurements[0].model}, on {measurements[0].threads} threads")
    _print_speeds(measurements, workloads)
    speeds = median_speeds(measurements)
    comparisons = compare(speeds)
    if _FLOAT32_FLEET in speeds:
        comparisons["float32 to the roofline"] = _roofline_shares(measurements)
    _print_ratios(comparisons, workloads)
    if chart:
        draw_chart(measurements, chart)


def _print_speeds(measurements: list[Measurement], workloads: list[str]) -> None:
    speeds = median_speeds(measurements)
    _print_header(["Median output tokens/s", *workloads, "Rounds", "Peak memory", "Precision used", "Version"])
    for contestant in sorted(CONTESTANTS.values(), key=lambda each: GROUPS.index(each.group)):
        own = [each for each in measurements if each.contestant == contestant.name]
        if not own:
            continue
        round_counts = sorted(set(Counter(each.workload for each in own).values()))
        _print_row(
            [
                contestant.name,
                *_cells(speeds[contestant.name], workloads, ".0f"),
                " or ".join(str(count) for count in round_counts),
                f"{max(each.peak_bytes for each in own) / 1e9:.1f} GB",
                " and ".join(sorted({each.precision for each in own})),
                " and ".join(sorted({each.version for each in own})),
            ]
        )


def _print_ratios(comparisons: dict[str, Ratios], workloads: list[str]) -> None:
    _print_header(["Ratio", *workloads, "Geometric mean"])
    for description, ratios in comparisons.items():
        mean = f"{geometric_mean(ratios.values()):.2f}" if len(ratios) == len(workloads) else ""
        _print_row([description, *_cells(ratios, workloads, ".2f"), mean])


def _roofline_shares(measurements: list[Measurement]) -> Ratios:
    """Use the best roofline of all. One that was measured in a slow moment would flatter the share."""
    shares = {}
    for workload in workload_names(measurements):
        turns = [each for each in measurements if each.workload == workload]
        fleet_seconds = [each.seconds for each in turns if each.contestant == _FLOAT32_FLEET]
        if fleet_seconds:
            shares[workload] = min(each.roofline_s for each in turns) / median(fleet_seconds)
    return shares


def _cells(values: dict[str, float], workloads: list[str], number_format: str) -> list[str]:
    return [format(values[workload], number_format) if workload in values else "" for workload in workloads]


def _print_header(titles: list[str]) -> None:
    print()
    _print_row(titles)
    print("|" + "---|" * len(titles))


def _print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    typer.run(report)
