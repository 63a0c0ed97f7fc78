"""`Executor`: what stands between the scheduler and the devices. It hides how many processes run a step."""

from typing import Any, Protocol

from engine.config import EngineConfig, ModelInfo
from engine.core.loop import StepRunner


class Executor(Protocol):
    micro_batches: int
    """Into how many parts the scheduler divides the running sequences, so that every device has one to work on."""

    def load(self, config: EngineConfig) -> tuple[StepRunner[Any], ModelInfo]:
        """Load the weights that `config` names, in place of any earlier ones."""

    def check(self, config: EngineConfig) -> None:
        """Raise ModelError if those weights cannot replace the present ones. This changes nothing."""
