"""From settings to a checked, warm runner."""

import gc
import time
from dataclasses import dataclass, replace

import torch

from engine.config import BLOCK_TOKENS, EngineConfig, ModelInfo
from engine.core.block_pool import blocks_for
from engine.errors import ModelError
from engine.kernels.reference import Kernels
from engine.model import support
from engine.model.cache import PAGED_ATTENTION, KvCache
from engine.model.checkpoint import Checkpoint
from engine.model.device import choose_device, choose_dtype, choose_limits, tuned_kernels
from engine.model.fusion import fuse
from engine.model.memory import cache_budget_bytes
from engine.model.network import Network
from engine.model.probe import PROBE_BLOCKS, Probe
from engine.model.runner import Runner


@dataclass(frozen=True, slots=True)
class _Trial:
    """A runner that passed the probe, with a tiny cache."""

    runner: Runner
    graphs: bool


def load_runner(config: EngineConfig) -> tuple[Runner, ModelInfo]:
    try:
        return _Loader(config).load()
    except torch.OutOfMemoryError as error:
        raise ModelError(
            f"{config.model} does not fit on the device. Choose a smaller model, or lower max_sequences, step_tokens or"
            f" the KV cache's size. ({str(error).split('. If reserved')[0]})"
        ) from error


class _Loader:
    def __init__(self, config: EngineConfig) -> None:
        if config.threads:
            torch.set_num_threads(config.threads)
        self._config = config
        self._device = choose_device(config)
        self._dtype = choose_dtype(config, self._device)
        self._checkpoint = Checkpoint(config.model, config.random_weights)
        support.check_supported(config.model, self._checkpoint.config)
        self._vocab_size: int = self._checkpoint.config.get_text_config().vocab_size
        self._limits = choose_limits(config, self._device, support.context_tokens(self._checkpoint.config))
        self._warnings = self._checkpoint.warnings()
        self._reading_s = 0.0

    def load(self) -> tuple[Runner, ModelInfo]:
        started = time.monotonic()
        trial = self._best_path()
        network, probed, graphs = trial.runner.network, trial.runner.cache, trial.graphs
        blocks = self._count_blocks(trial.runner)
        del trial
        _free_memory()
        limits = replace(self._limits, context_tokens=min(self._limits.context_tokens, blocks * BLOCK_TOKENS))
        if limits != self._limits:
            self._warnings.append(f"The KV cache holds {limits.context_tokens} tokens, so no job can be longer.")
        runner = Runner(network, probed.resized(blocks), limits, self._device, graphs)
        return runner, ModelInfo(
            revision=self._checkpoint.revision,
            device=str(self._device),
            dtype=str(self._dtype).removeprefix("torch."),
            kernels=probed.kernels.name,
            graphs=graphs,
            vocab_size=self._vocab_size,
            context_tokens=limits.context_tokens,
            max_sequences=limits.sequences,
            step_tokens=limits.step_tokens,
            cache_blocks=blocks,
            warm_up_s=time.monotonic() - started - self._reading_s,
            eos_token_ids=self._checkpoint.eos_token_ids(),
            defaults=self._checkpoint.defaults(),
            warnings=tuple(self._warnings),
        )

    def _best_path(self) -> _Trial:
        if tuned := tuned_kernels(self._config, self._device, self._dtype):
            found = self._try(tuned)
            if isinstance(found, _Trial):
                return found
            self._warnings.append(f"THE TUNED PATH IS OFF for {self._config.model}: {found}. A far slower path runs.")
            _free_memory()
        found = self._try(None)
        if isinstance(found, str):
            raise support.unsupported(self._config.model, f"over a paged cache {found}")
        return found

    def _try(self, tuned: Kernels | None) -> _Trial | str:
        """Load the model onto a path, with graphs if they are wanted and right. A string says what is wrong."""
        kernels, started = tuned or Kernels(), time.monotonic()
        model = self._checkpoint.load(self._dtype, self._device)
        self._reading_s += time.monotonic() - started
        probe = Probe(model, self._vocab_size, self._limits, kernels)
        model.set_attn_implementation(PAGED_ATTENTION)
        if tuned:
            fuse(model, tuned)

        def attempt(graphs: bool) -> _Trial | str:
            try:
                runner = Runner(Network(model), KvCache(kernels, PROBE_BLOCKS), probe.limits, self._device, graphs)
                return probe.find_fault(runner) or _Trial(runner, graphs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # A model or a compiler that does not fit the path can fail in any way.
                return f"it fails with {type(error).__name__}: {str(error).strip()[-400:]}"

        wanted = self._device.type == "cuda" if self._config.graphs is None else self._config.graphs
        if not (tuned and wanted):
            return attempt(graphs=False)
        if isinstance(with_graphs := attempt(graphs=True), _Trial):
            return with_graphs
        if isinstance(without := attempt(graphs=False), _Trial):
            self._warnings.append(f"GRAPHS ARE OFF for {self._config.model}: with them {with_graphs}.")
        return without

    def _count_blocks(self, trial: Runner) -> int:
        _free_memory()
        budget, needed = cache_budget_bytes(self._config, trial, self._limits, self._device), trial.cache.block_bytes
        if budget < needed:
            raise ModelError(
                f"The KV cache needs at least {needed} bytes. Give it more, raise gpu_memory_fraction, or free memory."
            )
        return min(budget // needed, (self._limits.sequences + 1) * blocks_for(self._limits.context_tokens))


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
