"""Chooses the device of each pipeline stage from the `device` setting."""

import os
from dataclasses import replace

from engine.config import EngineConfig
from engine.errors import ModelError
from engine.gpu_discovery import find_gpus


def config_for_stage(config: EngineConfig, rank: int) -> EngineConfig:
    """The settings for one stage, with its rank and its own device. Raises ModelError for a wrong list of devices."""
    if not config.device and not find_gpus().usable:
        return replace(config, stage=rank)  # The loader takes the CPU, and warns if there is a GPU that it cannot use.
    setting = config.device or "cuda"
    if setting == "cpu":
        return replace(config, stage=rank, device="cpu")
    if setting == "cuda":
        local_rank = os.environ.get("LOCAL_RANK", rank)
        return replace(config, stage=rank, device=f"cuda:{local_rank}")
    devices = setting.split(",")
    kinds = {device.split(":")[0] for device in devices}
    if len(devices) != config.stages or len(kinds) > 1:
        raise ModelError(
            f"{config.stages} stages need as many devices of one kind, but the device setting is {setting!r}."
            " Name one GPU for each stage, as in cuda:0,cuda:1, or use cpu."
        )
    return replace(config, stage=rank, device=devices[rank])


def check_shared_gpus(config: EngineConfig) -> None:
    """For stages on one machine: raise ModelError if two share a GPU without a fixed size for their KV caches."""
    devices = (config.device or "").split(",")
    gpus = [device for device in devices if device.startswith("cuda")]
    if len(set(gpus)) < len(gpus) and not config.kv_cache_bytes:
        raise ModelError(
            "Stages that share a GPU would each try to take all its memory."
            " Use --kv-cache to set the size of each stage's KV cache."
        )
