"""From settings to a checked runner."""

from typing import Any

import torch

from engine.config import BLOCK_TOKENS, EngineConfig, ModelInfo
from engine.core.block_pool import blocks_for
from engine.errors import ModelError
from engine.kernels.reference import Kernels
from engine.model import support
from engine.model.cache import PAGED_ATTENTION, KvCache
from engine.model.checkpoint import Checkpoint
from engine.model.device import cache_budget_bytes, choose_device, choose_dtype, tuned_kernels
from engine.model.fusion import fuse
from engine.model.probe import PROBE_BLOCKS, Probe
from engine.model.runner import Runner


def load_runner(config: EngineConfig) -> tuple[Runner, ModelInfo]:
    if config.threads:
        torch.set_num_threads(config.threads)
    device = choose_device(config)
    dtype = choose_dtype(config, device)
    checkpoint = Checkpoint(config.model)
    support.check_supported(config.model, checkpoint.config)
    warnings = checkpoint.warnings()

    kernels = tuned_kernels(config, device, dtype)
    model, probed, fault = _prepare(checkpoint, kernels, dtype, device)
    if fault and kernels:
        warnings.append(f"THE TUNED PATH IS OFF for {config.model}: {fault}. The slower reference path runs.")
        del model
        model, probed, fault = _prepare(checkpoint, None, dtype, device)
    if fault:
        raise support.unsupported(config.model, f"over a paged cache {fault}")

    context = support.context_tokens(checkpoint.config)
    blocks = min(
        cache_budget_bytes(config, device) // probed.block_bytes, (config.max_sequences + 1) * blocks_for(context)
    )
    if not blocks:
        raise ModelError(f"The KV cache needs at least {probed.block_bytes} bytes; give it more.")
    if blocks * BLOCK_TOKENS < context:
        context = blocks * BLOCK_TOKENS
        warnings.append(f"The KV cache holds {context} tokens, so no job can be longer than that.")
    info = ModelInfo(
        revision=checkpoint.revision,
        device=str(device),
        dtype=str(dtype).removeprefix("torch."),
        kernels=probed.kernels.name,
        vocab_size=checkpoint.config.get_text_config().vocab_size,
        context_tokens=context,
        cache_blocks=blocks,
        eos_token_ids=checkpoint.eos_token_ids(),
        defaults=checkpoint.defaults(),
        warnings=tuple(warnings),
    )
    return Runner(model, KvCache(probed.kernels, blocks), config.max_sequences, context, device), info


def _prepare(
    checkpoint: Checkpoint, tuned: Kernels | None, dtype: torch.dtype, device: torch.device
) -> tuple[Any, KvCache, str | None]:
    """The model on the paged path, the small cache that it was tried with, and what is wrong with it."""
    model = checkpoint.load(dtype, device)
    probe = Probe(model, checkpoint.config.get_text_config().vocab_size, support.context_tokens(checkpoint.config))
    model.set_attn_implementation(PAGED_ATTENTION)
    if tuned:
        fuse(model, tuned)
    cache = KvCache(tuned or Kernels(), PROBE_BLOCKS)
    return model, cache, probe.find_fault(model, cache)
