"""Draws the results of the throughput benchmark as a bar chart."""

from pathlib import Path
from typing import Any

from benchmarks.throughput.contestants import BARE_ENGINE, CONTESTANTS, GROUPS, Contestant, Group
from benchmarks.throughput.results import Measurement, Speeds, median_speeds, workload_names

_BLUE = "#1f6feb"
_GREY = "#9aa4b2"
_BAR_INCHES = 0.3
_PANEL_INCHES = 2.6
_LABELS_INCHES = 2.4
_TITLES_INCHES = 0.7
_ROOM_FOR_NUMBER = 1.22


def draw_chart(measurements: list[Measurement], path: Path) -> None:
    """Save a chart with a row of panels for each precision, and a column for each workload. A column has one scale."""
    from matplotlib.figure import Figure

    speeds = median_speeds(measurements)
    workloads = workload_names(measurements)
    group_of = {each.contestant: _group_used(each) for each in measurements}
    shown = [each for each in CONTESTANTS.values() if each.name in speeds and each.engine != BARE_ENGINE]
    if not shown:
        raise SystemExit("The chart shows the fleet and its peers, and none of them has been measured.")
    groups = {group: [each for each in shown if group_of[each.name] == group] for group in GROUPS}
    groups = {group: members for group, members in groups.items() if members}

    size = (_LABELS_INCHES + _PANEL_INCHES * len(workloads), _TITLES_INCHES + _BAR_INCHES * (len(shown) + len(groups)))
    figure = Figure(figsize=size, layout="constrained")
    heights = [len(members) for members in groups.values()]
    grid = figure.subplots(len(groups), len(workloads), sharey="row", squeeze=False, height_ratios=heights)
    for panels, (group, members) in zip(grid, groups.items(), strict=True):
        for panel, workload in zip(panels, workloads, strict=True):
            _draw_bars(panel, members, speeds, workload)
            fastest = max(speeds[each.name].get(workload, 1) for each in shown)
            panel.set(xlim=(0, fastest * _ROOM_FOR_NUMBER), xticks=[])
        panels[0].set_ylabel(group, fontweight="bold")
    for panel, workload in zip(grid[0], workloads, strict=True):
        panel.set_title(workload)
    figure.supxlabel("output tokens/s", fontsize="medium")
    figure.align_ylabels()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def _group_used(measurement: Measurement) -> Group:
    """A peer's default may turn out to be float32, such as on a processor without bfloat16 instructions."""
    contestant = CONTESTANTS[measurement.contestant]
    used_float32 = measurement.precision == "float32" or "f32 arithmetic" in measurement.precision
    if contestant.is_default and used_float32:
        return "float32"
    return contestant.group


def _draw_bars(panel: Any, contestants: list[Contestant], speeds: Speeds, workload: str) -> None:
    lengths = [speeds[each.name].get(workload, 0) for each in contestants]
    colours = [_GREY if each.is_peer else _BLUE for each in contestants]
    bars = panel.barh([each.title for each in contestants], lengths, color=colours)
    panel.bar_label(bars, [f"{length:.0f}" if length else "not run" for length in lengths], padding=3)
    panel.set_ylim(len(contestants) - 0.4, -0.6)  # The first is at the top.
    panel.spines[["top", "right", "bottom"]].set_visible(False)
