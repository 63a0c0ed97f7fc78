"""Proves and tunes the whole GPU path in under nine minutes: `python -m benchmarks.gpu.check`.

The tasks that check results share the card, and run side by side. Those that measure time or memory have it alone.
"""

import os
import signal
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import psutil
import torch
import typer

from benchmarks.gpu import faults, kernels, load, logits, scenarios, sweep, throughput, timings
from benchmarks.gpu.cases import cases
from benchmarks.gpu.machine import Machine, describe, prepare_environment, require_gpu
from benchmarks.gpu.tasks import Outcome, Task, TaskRunner

PARTS = ("kernels", "logits", "faults", "sanitizer", "tiles", "timings", "throughput", "load")
_TOTAL_S = 525
_RESERVED_SHARE = 0.8  # A round may take all the time but this share of what the later ones are expected to need.
_BYTES_A_TASK = 4 << 30  # of the card, for each task that shares it
_PRELOAD = [module.__name__ for module in (faults, kernels, load, logits, sweep, throughput, timings)]


@dataclass(frozen=True, slots=True)
class Round:
    """Tasks that may run side by side."""

    expected_s: float
    tasks: list[Task]


def plan_rounds(machine: Machine, report_folder: Path) -> list[Round]:
    shared = [Task("load", "write the checkpoint", partial(load.write_checkpoint, machine))]
    for name in scenarios.SCENARIOS:
        shared.append(Task("logits", name, partial(logits.check, machine, name)))
    for name in kernels.check_names(machine):
        shared.append(Task("kernels", name, partial(kernels.check, machine, name)))
    shared.append(Task("faults", "in the kernels' check", partial(faults.check_kernel_gate, machine)))
    shared.append(Task("faults", "in the logits' check", partial(faults.check_logit_gate, machine)))
    for name in kernels.sanitized_names(machine):
        shared.append(Task("sanitizer", name, partial(kernels.check_under_sanitizer, machine, name)))
    for share in sweep.shares(machine):
        shared.append(Task("tiles", f"compile and check {share}", partial(sweep.check_candidates, machine, share)))

    def alone(expected_s: float, part: str, name: str, work: partial[None]) -> Round:
        return Round(expected_s, [Task(part, name, work)])

    rounds = [
        alone(10, "card", "versions and peaks", partial(describe, machine)),
        Round(120, shared),
        alone(40, "tiles", "sweep", partial(sweep.time_candidates, machine, report_folder)),
        alone(20, "timings", "each kernel", partial(timings.time_kernels, machine)),
    ]
    for index, case in enumerate(cases(machine.smoke)):
        rounds.append(alone(75, "throughput", case.name, partial(throughput.time_and_profile, machine, index)))
    rounds.append(alone(45, "load", "unquantised", partial(load.check, machine, None)))
    rounds.append(alone(50, "load", "fp8", partial(load.check, machine, "fp8")))
    return rounds


class Report:
    """Goes to stdout and to a file, which is whole up to the last task that ended."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.outcomes: list[Outcome] = []
        path.write_text("")

    def add(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        heading = f"{outcome.task.part}, {outcome.task.name}: {outcome.status} ({outcome.seconds:.0f} s)"
        self.write("\n    ".join([heading, *outcome.lines]))

    def write(self, text: str) -> None:
        print(text, flush=True)
        with self.path.open("a") as file:
            print(text, file=file)


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Run only these: {', '.join(PARTS)}.")] = None,
    smoke: Annotated[bool, typer.Option("--smoke", help="Run at a tiny size, on the CPU.")] = False,
    out: Annotated[Path, typer.Option(help="The folder for the report, the logs and the tiles.")] = Path("gpu-check"),
    seconds: Annotated[int, typer.Option(min=1, help="Stop after so long.")] = _TOTAL_S,
) -> None:
    """Check, tune and time the GPU path. The exit status is 1 if a task failed or ran out of time."""
    started = time.monotonic() - (time.time() - psutil.Process().create_time())  # The imports count too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if unknown := set(parts or ()) - set(PARTS):
        raise typer.BadParameter(f"There is no part {min(unknown)!r}. The parts are {', '.join(PARTS)}.")
    at_once = len(os.sched_getaffinity(0))
    if not smoke:
        require_gpu()
        at_once = min(at_once, max(1, torch.cuda.get_device_properties(0).total_memory // _BYTES_A_TASK))
    prepare_environment(smoke)
    os.environ.setdefault("OMP_NUM_THREADS", "1" if smoke else "4")
    (out / "logs").mkdir(parents=True, exist_ok=True)
    report = Report(out / "report.txt")
    runner = TaskRunner(out / "logs", _PRELOAD)

    with tempfile.TemporaryDirectory() as scratch:
        rounds = _only(plan_rounds(Machine(smoke, Path(scratch)), out), {"card", *(parts or PARTS)})
        for index, current in enumerate(rounds):
            left_s = started + seconds - time.monotonic()
            later_s = sum(later.expected_s for later in rounds[index + 1 :])
            fair_share_s = left_s * current.expected_s / (current.expected_s + later_s)
            limit_s = max(fair_share_s, left_s - _RESERVED_SHARE * later_s)
            for outcome in runner.run(current.tasks, at_once, time.monotonic() + limit_s):
                report.add(outcome)

    counts = Counter(outcome.status for outcome in report.outcomes)
    summary = ", ".join(f"{count} {status}" for status, count in counts.items())
    report.write(f"{summary}, in {time.monotonic() - started:.0f} s. The report is {report.path}.")
    if again := {each.task.part: None for each in report.outcomes if each.status not in ("passed", "skipped")}:
        report.write(f"These parts did not pass: {' '.join(again)}. Name one to run it alone, with all the time.")
        raise typer.Exit(1)


def _only(rounds: list[Round], parts: set[str]) -> list[Round]:
    chosen = [Round(each.expected_s, [task for task in each.tasks if task.part in parts]) for each in rounds]
    return [each for each in chosen if each.tasks]


if __name__ == "__main__":
    typer.run(main)
