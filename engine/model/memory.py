"""How much memory the KV cache gets."""

import psutil
import torch

from engine.config import BLOCK_TOKENS, EngineConfig
from engine.core.messages import Sampling
from engine.core.step import Step, StepDraft
from engine.errors import ModelError
from engine.model.general import GeneralRunner
from engine.model.runner import Limits, Runner

_HOST_CACHE_BYTES = 4 << 30
_COPIES_OF_A_STATE = 4  # its own, one in the stack, the stack's padding, and room for a prompt's pass


class NoRoomError(ModelError):
    """For the KV cache."""


def paged_blocks(config: EngineConfig, trial: Runner, limits: Limits, device: torch.device) -> int:
    """On a GPU, what is left after the graphs and the worst step of `trial`, a runner with a tiny cache."""
    if device.type == "cuda" and not config.kv_cache_bytes:
        step = worst_step(limits)
        trial.sample(step, trial.forward(step))()  # torch keeps what the step used, so the driver counts it.
    return _count(_budget_bytes(config, device), trial.cache.block_bytes)


def general_capacity(
    config: EngineConfig, trial: GeneralRunner, limits: Limits, device: torch.device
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


def worst_step(limits: Limits) -> Step:
    """The most tokens and the most samples at once. Its results mean nothing."""
    draft = StepDraft()
    sequences = min(limits.sequences, limits.step_tokens)
    for slot in range(sequences):
        length = min(limits.context_tokens, limits.step_tokens - draft.size - (sequences - slot - 1))
        draft.admitted.append((slot, Sampling(1, 50, 0.9, slot), 0))
        draft.add_tokens(slot, 0, [0] * length)
        draft.add_logits()
        draft.add_sample(slot)
    return draft.freeze()
