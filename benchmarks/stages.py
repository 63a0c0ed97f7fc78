"""Measures the speed-up from pipeline parallelism on the CPU, and the share of the weights that each stage loads.

The same workload runs alternately on an engine with one thread, and on one split into stages of one thread each.

    python -m benchmarks.stages [WORKLOAD.jsonl]
"""

from pathlib import Path
from statistics import median
from typing import Annotated

import torch
import typer

from benchmarks.throughput.runners import Setup, time_engine
from benchmarks.workloads import DEFAULT_MODEL, made_up_workloads, read_workload, tokenise_workloads
from engine.config import EngineConfig
from engine.model.layers.split import count_weights
from engine.model.loading.checkpoint import Checkpoint


def main(
    workload: Annotated[Path | None, typer.Argument(help="A JSONL file; by default one is made up.")] = None,
    model: str = DEFAULT_MODEL,
    stages: int = 2,
    rounds: int = 3,
    jobs: int = 96,
) -> None:
    _print_weight_shares(model, stages)
    rows = read_workload(workload) if workload else made_up_workloads(jobs)["distinct"]
    (case,) = tokenise_workloads(model, {"": rows})

    speeds_by_stages: dict[int, list[float]] = {1: [], stages: []}
    for _ in range(rounds):
        for stage_count, speeds in speeds_by_stages.items():
            setup = Setup(model, threads=1, settings={"stages": stage_count, "speculate": False})
            timing = time_engine(setup, case)
            speeds.append(timing.tokens_per_s)
            print(f"In {stage_count}: {timing.tokens_per_s:.0f} tokens/s", flush=True)
    speed_up = median(speeds_by_stages[stages]) / median(speeds_by_stages[1])
    print(f"{stages} stages are {speed_up:.2f} times as fast as one.")


def _print_weight_shares(model: str, stages: int) -> None:
    all_weights = Checkpoint(EngineConfig(model)).weight_count()
    for stage in range(stages):
        checkpoint = Checkpoint(EngineConfig(model, stages=stages, stage=stage))
        stage_model = checkpoint.load(torch.float32, torch.device("cpu"))
        print(f"Stage {stage + 1} loads {count_weights(stage_model) / all_weights:.1%} of the weights.")


if __name__ == "__main__":
    typer.run(main)
