"""How much memory the KV cache gets."""

import psutil
import torch

from engine.config import BLOCK_TOKENS, EngineConfig
from engine.errors import ModelError
from engine.model.fallback.runner import FallbackRunner
from engine.model.layers.kv_cache import KvCache
from engine.model.paged.runner import Limits

_HOST_CACHE_BYTES = 4 << 30
_COPIES_OF_A_STATE = 4  # its own, one in the stack, the stack's padding, and room for a prompt's pass


class NoRoomError(ModelError):
    """For the KV cache."""


def paged_blocks(config: EngineConfig, cache: KvCache, device: torch.device) -> int:
    """How many blocks like those of `cache` fit. On a GPU, whatever torch holds at this moment is left to it."""
    return _count(_budget_bytes(config, device), cache.block_bytes)


def general_capacity(
    config: EngineConfig, trial: FallbackRunner, limits: Limits, device: torch.device
) -> tuple[int, int]:
    """Sequences and blocks. A state has a part of fixed size, and one that grows with each token."""
    short, long = (trial.state_bytes(length) for length in (2, 3))
    fixed_bytes, block_bytes = max(1, short - 2 * (long - short)), max(1, (long - short) * BLOCK_TOKENS)
    budget = _budget_bytes(config, device) // _COPIES_OF_A_STATE
    sequences = min(limits.sequences, _count(budget // 2, fixed_bytes))
    return sequences, _count(budget - sequences * fixed_bytes, block_bytes)


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available


def _budget_bytes(config: EngineConfig, device: torch.device) -> int:
    if config.kv_cache_bytes:
        return config.kv_cache_bytes
    if device.type != "cuda":
        return min(_HOST_CACHE_BYTES, free_bytes(device) // 4)
    free, total = torch.cuda.mem_get_info(device)  # Other programs' memory is not free either.
    return int(free - total * (1 - config.gpu_memory_fraction))


def _count(budget: int, needed: int) -> int:
    if budget < needed:
        raise NoRoomError(
            f"The KV cache needs at least {needed} bytes. Give it more, raise gpu_memory_fraction, or free memory."
        )
    return budget // needed
