"""Draws the results of the throughput benchmark as a bar chart."""

from pathlib import Path

Speeds = dict[str, dict[str, float]]
"""Output tokens/s, by workload and then by contestant."""

_BLUE = "#1f6feb"
_GREY = "#9aa4b2"


def draw_chart(speeds: Speeds, contestants: list[str], path: Path) -> None:
    """Save a chart with a panel for each workload, and a bar for each of `contestants`. The first is highlighted."""
    from matplotlib.figure import Figure

    colours = [_BLUE] + [_GREY] * (len(contestants) - 1)
    figure = Figure(figsize=(3.2 * len(speeds), 2.2), layout="constrained")
    (panels,) = figure.subplots(nrows=1, ncols=len(speeds), sharey=True, squeeze=False)
    for panel, (workload, by_contestant) in zip(panels, speeds.items(), strict=True):
        lengths = [by_contestant[name] for name in contestants]
        bars = panel.barh(contestants, lengths, color=colours)
        panel.bar_label(bars, fmt="%.0f", padding=3)
        panel.set(title=workload, xlabel="output tokens/s", xticks=[], xmargin=0.15)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()  # The panels share this axis.
    figure.savefig(path, metadata={"Date": None, "Creator": None})
