"""The benchmark's measurements, and the JSONL files that keep them."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

Speeds = dict[str, dict[str, float]]
"""Output tokens/s, by contestant and then by workload."""


@dataclass(frozen=True, slots=True)
class Measurement:
    """One turn of one contestant on one workload. It is one line of a results file."""

    contestant: str
    workload: str
    model: str
    threads: int
    version: str
    precision: str
    tokens: int
    seconds: float
    peak_bytes: int
    roofline_s: float
    """The least time for the workload in float32, at the best rates that the processor had reached by then."""

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.seconds


def append_measurement(path: Path, measurement: Measurement) -> None:
    with path.open("a") as file:
        file.write(json.dumps(asdict(measurement)) + "\n")


def read_measurements(paths: list[Path]) -> list[Measurement]:
    """Read several files as one. Exit if their measurements cannot be compared."""
    measurements = []
    for path in paths:
        measurements += [Measurement(**json.loads(line)) for line in path.read_text().splitlines()]
    if not measurements:
        raise SystemExit("The results files hold no measurements.")
    if len({(each.model, each.threads) for each in measurements}) > 1:
        raise SystemExit("The results are for different models or numbers of threads. Report on them separately.")
    sizes = {(each.workload, each.tokens) for each in measurements}
    if len(sizes) > len({each.workload for each in measurements}):
        raise SystemExit("The results have different workloads of the same name. Report on them separately.")
    return measurements


def median_speeds(measurements: list[Measurement]) -> Speeds:
    rounds = defaultdict(list)
    for measurement in measurements:
        rounds[measurement.contestant, measurement.workload].append(measurement.tokens_per_s)
    speeds: Speeds = {}
    for (contestant, workload), speed_of_each_round in rounds.items():
        speeds.setdefault(contestant, {})[workload] = median(speed_of_each_round)
    return speeds


def workload_names(measurements: list[Measurement]) -> list[str]:
    return list(dict.fromkeys(measurement.workload for measurement in measurements))
