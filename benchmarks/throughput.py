"""The whole fleet against `transformers.generate` on the CPU, in alternating rounds."""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Annotated

import typer

from benchmarks.baseline import time_generate
from benchmarks.sandbox import sandbox
from benchmarks.workloads import Row, made_up_workload, output_tokens, read_workload
from fleet.settings import model_name
from fleet.streams.frames import channel

_RUN = "benchmark"
_SILENCE_S = 300


@dataclass(frozen=True, slots=True)
class FleetTimes:
    run_s: float
    status_up_s: float
    status_down_s: float


def time_fleet(model: str, rows: list[Row]) -> FleetTimes:
    """A new fleet, so the prefix cache is cold. The clock runs from starting `enqueue` to hearing `run_done`."""
    with sandbox() as box:

        def time_status() -> float:
            started = time.perf_counter()
            if (report := box.status(_RUN))["usage"]["completion_tokens"] != output_tokens(rows):
                raise SystemExit(f"The fleet did not do the work that was asked for: {report}")
            return time.perf_counter() - started

        box.run("fleet", "up", "-m", model)
        with box.redis().pubsub() as frames:
            frames.subscribe(channel(_RUN))
            frames.get_message(timeout=_SILENCE_S)
            started = time.perf_counter()
            box.enqueue(rows, "-m", model, "--name", _RUN)
            while message := frames.get_message(timeout=_SILENCE_S):
                if json.loads(message["data"])["events"][-1]["type"] == "run_done":
                    break
            run_s = time.perf_counter() - started
        status_up_s = time_status()
        box.run("fleet", "down")
        return FleetTimes(run_s, status_up_s, time_status())


def main(
    workloads: Annotated[list[Path] | None, typer.Argument(help="JSONL files; by default one is made up.")] = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rounds: int = 3,
    jobs: Annotated[int, typer.Option(help="Rows in the made-up workload.")] = 96,
) -> None:
    named = {path.stem: read_workload(path) for path in workloads or ()} or {"made-up": made_up_workload(jobs)}
    for name, rows in named.items():
        tokens = output_tokens(rows)
        ours, theirs = [], []
        for number in range(1, rounds + 1):
            ours.append(time_fleet(model_name(model), rows))
            theirs.append(time_generate(model, rows))
            print(f"{name}, round {number}: {tokens / ours[-1].run_s:.0f} and {tokens / theirs[-1]:.0f} tokens/s")
        fleet_s, generate_s = median(times.run_s for times in ours), median(theirs)
        print(
            f"{name}: Tokenmill {tokens / fleet_s:.0f} tokens/s, transformers.generate {tokens / generate_s:.0f},"
            f" ratio {generate_s / fleet_s:.2f}; `producer status` {median(t.status_up_s for t in ours):.2f} s,"
            f" or {median(t.status_down_s for t in ours):.2f} s with the servers down"
        )


if __name__ == "__main__":
    typer.run(main)
