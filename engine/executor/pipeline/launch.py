"""Where a pipeline's processes run, and starting those after the first."""

import os
import subprocess
from dataclasses import dataclass
from typing import Self

from engine.errors import EngineError, ModelError
from engine.processes import start_module

UNANSWERED = 3
"""The exit status of a stage that found no first stage to join."""


@dataclass(frozen=True, slots=True)
class Place:
    """A stage's rank, and where the first listens."""

    rank: int
    stages: int
    host: str
    port: int

    @classmethod
    def from_torchrun(cls, stages: int) -> Self | None:
        """None unless its variables are set. Its own store has the port before ours, and outlives a restart."""
        if stages == 1 or not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            return None
        if (size := int(os.environ["WORLD_SIZE"])) != stages:
            raise ModelError(f"torchrun started {size} processes for {stages} stages. Make the two numbers equal.")
        return cls(int(os.environ["RANK"]), stages, os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]) + 1)


def start_stage(place: Place) -> subprocess.Popen[bytes]:
    return start_module("engine.executor.pipeline.stage", place.rank, place.stages, place.host, place.port)


def follow(place: Place) -> None:
    """Be a later stage, anew after each restart of the pipeline, until its first stage stays away."""
    while True:
        with start_stage(place) as process:
            try:
                if process.wait() == UNANSWERED:
                    raise EngineError(f"The first stage does not answer at {place.host}:{place.port}.")
            finally:
                process.kill()
