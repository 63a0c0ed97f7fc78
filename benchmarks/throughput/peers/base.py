"""What the peers have in common: their settings, their interface, and where their files are."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from benchmarks.workloads import Job

WARM_UP_PROMPT = tuple(range(100, 120))
WARM_UP_TOKENS = 4


@dataclass(frozen=True, slots=True)
class PeerSettings:
    model: str
    mode: str
    """Which of the peer's precisions to use, such as "default" or "float32"."""
    threads: int
    kv_cache_gib: int

    def find_converted_model(self) -> Path:
        """Return the model in the running peer's own format, or exit if it has not been converted."""
        environment = Path(sys.prefix)
        path = converted_model(environment, self.model, self.mode)
        if not path.exists():
            command = f"python -m benchmarks.throughput.install {environment.name} --peers {environment.parent}"
            raise SystemExit(f"The model has not been converted for this peer. Run `{command} --model {self.model}`.")
        return path


class Peer(Protocol):
    """An engine that has been set up for one model at one precision."""

    version: str
    precision: str
    """What the engine says that it uses, which need not be what it was asked for."""

    def cold_start(self, jobs: list[Job]) -> None:
        """Get ready for these jobs, with an empty prefix cache. This is not timed."""

    def generate(self, jobs: list[Job]) -> int:
        """Run the jobs, and return how many tokens they generated."""

    def release(self) -> None:
        """Free the memory that the next cold start would free anyway."""


def converted_model(environment: Path, model: str, mode: str) -> Path:
    """Return where a peer's environment keeps the model in the peer's own format."""
    return environment / "converted" / model.strip("/").replace("/", "--") / mode


def llama_cpp_build(environment: Path) -> Path:
    return environment / "build"
