"""Chooses the executor that an engine's settings ask for."""

from engine.config import EngineConfig
from engine.executor.base import Executor
from engine.executor.parallel_config import ParallelConfig
from engine.executor.pipeline.executor import PipelineExecutor
from engine.executor.single_device import SingleDeviceExecutor


def start_executor(config: EngineConfig) -> Executor:
    """Create the executor, and start any processes that it needs. No weights are loaded yet."""
    parallel = ParallelConfig.from_engine_config(config)
    if parallel.stages > 1:
        return PipelineExecutor(config, parallel)
    return SingleDeviceExecutor(parallel)
