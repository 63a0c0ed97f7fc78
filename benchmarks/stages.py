"""A model in stages of one thread each, against one engine of one thread."""

from pathlib import Path
from statistics import median
from typing import Annotated

import torch
import typer

from benchmarks.throughput.contestants import Setup, time_engine
from benchmarks.workloads import made_up_workloads, read_workload, tokenised
from engine.config import EngineConfig
from engine.model.layers.split import count_weights
from engine.model.loading.checkpoint import Checkpoint


def main(
    workload: Annotated[Path | None, typer.Argument(help="A JSONL file; by default one is made up.")] = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    stages: int = 2,
    rounds: int = 3,
    jobs: int = 96,
) -> None:
    whole = Checkpoint(EngineConfig(model)).weight_count()
    for stage in range(stages):
        part = Checkpoint(EngineConfig(model, stages=stages, stage=stage)).load(torch.float32, torch.device("cpu"))
        print(f"Stage {stage + 1} loads {count_weights(part) / whole:.1%} of the weights.")
    del part
    (case,) = tokenised(model, {"": read_workload(workload) if workload else made_up_workloads(jobs)["distinct"]})
    speeds: dict[int, list[float]] = {1: [], stages: []}
    for _ in range(rounds):
        for count, found in speeds.items():
            timing = time_engine(Setup(model, 1, {"stages": count, "speculate": False}), case)
            found.append(timing.tokens / timing.seconds)
            print(f"In {count}: {found[-1]:.0f} tokens/s", flush=True)
    print(f"{stages} stages are {median(speeds[stages]) / median(speeds[1]):.2f} times as fast as one.")


if __name__ == "__main__":
    typer.run(main)
