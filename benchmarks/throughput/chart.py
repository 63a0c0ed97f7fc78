"""The speeds as a bar chart."""

from pathlib import Path

_OURS, _OTHERS = "#1f6feb", "#9aa4b2"


def draw_chart(speeds: dict[str, dict[str, float]], path: Path) -> None:
    """A panel for each workload, with Tokenmill's bar first."""
    from matplotlib.figure import Figure

    figure = Figure((3.2 * len(speeds), 2.2), layout="constrained")
    panels = figure.subplots(1, len(speeds), sharey=True, squeeze=False)[0]
    for panel, (workload, row) in zip(panels, speeds.items(), strict=True):
        bars = panel.barh(list(row), list(row.values()), color=[_OURS] + [_OTHERS] * (len(row) - 1))
        panel.bar_label(bars, fmt="%.0f", padding=3)
        panel.set(title=workload, xlabel="output tokens/s", xticks=[], xmargin=0.15)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, metadata={"Date": None, "Creator": None})
