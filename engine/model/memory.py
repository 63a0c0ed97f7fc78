"""How much memory the KV cache gets."""

import psutil
import torch

from engine.config import EngineConfig
from engine.core.messages import Sampling
from engine.core.step import Step, StepDraft
from engine.model.runner import Limits, Runner

_HOST_CACHE_BYTES = 4 << 30


def cache_budget_bytes(config: EngineConfig, trial: Runner, limits: Limits, device: torch.device) -> int:
    """On a GPU, what is left after the graphs and the worst step of `trial`, a runner with a tiny cache."""
    if config.kv_cache_bytes:
        return config.kv_cache_bytes
    if device.type != "cuda":
        return min(_HOST_CACHE_BYTES, psutil.virtual_memory().available // 4)
    step = worst_step(limits)
    trial.sample(step, trial.forward(step))()
    # torch keeps what the step used, so the driver's count includes it, and other programs' memory too.
    free, total = torch.cuda.mem_get_info(device)
    return int(free - total * (1 - config.gpu_memory_fraction))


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
