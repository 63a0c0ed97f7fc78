"""The ratios by which Tokenmill is judged. Each compares like with like."""

from statistics import geometric_mean

from benchmarks.throughput.contestants import BARE_ENGINE, CONTESTANTS, FLEET, TOKENMILL_SETTINGS, Group
from benchmarks.throughput.results import Speeds

Ratios = dict[str, float]
"""A ratio for each workload."""


def compare(speeds: Speeds) -> dict[str, Ratios]:
    """Return each comparison for which there are measurements, by its description."""
    float32 = f"{FLEET}-float32"
    peers_at_defaults = [name for name, each in CONTESTANTS.items() if each.is_peer and each.is_default]
    sides = {
        "bfloat16 to the fastest peer at its defaults": (f"{FLEET}-bfloat16", peers_at_defaults),
        "float32, the default, to the fastest peer at its defaults": (float32, peers_at_defaults),
        "float32 to the fastest float32 peer": (float32, _peers_in("float32")),
    }
    if eight_bit := _fastest_eight_bit_fleet(speeds):
        sides[f"{CONTESTANTS[eight_bit].mode} to the fastest 8-bit peer"] = (eight_bit, _peers_in("8-bit"))
    for mode in TOKENMILL_SETTINGS:
        sides[f"The fleet to the engine alone, in {mode}"] = (f"{FLEET}-{mode}", [f"{BARE_ENGINE}-{mode}"])
        if mode != "float32":
            sides[f"{mode} to float32"] = (f"{FLEET}-{mode}", [float32])

    comparisons = {}
    for description, (name, rivals) in sides.items():
        if ratios := _ratios_to_fastest(speeds, name, rivals):
            comparisons[description] = ratios
    return comparisons


def _peers_in(group: Group) -> list[str]:
    return [name for name, each in CONTESTANTS.items() if each.is_peer and each.group == group]


def _fastest_eight_bit_fleet(speeds: Speeds) -> str | None:
    """Choose one mode for all workloads, as a user must. Only the workloads that every mode has run can decide."""
    names = [name for name in speeds if CONTESTANTS[name].engine == FLEET and CONTESTANTS[name].group == "8-bit"]
    if not names:
        return None
    common_workloads = set.intersection(*(set(speeds[name]) for name in names))
    if not common_workloads:
        return None
    return max(names, key=lambda name: geometric_mean(speeds[name][workload] for workload in common_workloads))


def _ratios_to_fastest(speeds: Speeds, name: str, rivals: list[str]) -> Ratios:
    """The fastest rival may be another one on each workload."""
    ratios = {}
    for workload, speed in speeds.get(name, {}).items():
        rival_speeds = [speeds[rival][workload] for rival in rivals if workload in speeds.get(rival, {})]
        if rival_speeds:
            ratios[workload] = speed / max(rival_speeds)
    return ratios
