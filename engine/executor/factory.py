"""Chooses the executor that an engine's settings ask for."""

from engine.config import EngineConfig
from engine.executor.base import Executor
from engine.executor.pipeline.driver import PipelineExecutor
from engine.executor.single_device import SingleDeviceExecutor


def start_executor(config: EngineConfig) -> Executor:
    if config.stages > 1:
        return PipelineExecutor(config)
    return SingleDeviceExecutor()
