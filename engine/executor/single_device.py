"""The executor for a model that fits one device. It runs each step in the step loop's own process."""

from typing import Any

from engine.config import EngineConfig, ModelInfo
from engine.core.loop import StepRunner
from engine.model.loading.loader import check_weights, load_runner


class SingleDeviceExecutor:
    micro_batches = 1

    def load(self, config: EngineConfig) -> tuple[StepRunner[Any], ModelInfo]:
        return load_runner(config)

    def check(self, config: EngineConfig) -> None:
        check_weights(config)
