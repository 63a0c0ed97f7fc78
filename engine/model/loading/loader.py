"""From settings to a checked, warm runner, on the fastest path that is right for the model."""

import gc
import math
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from engine.config import BLOCK_TOKENS, EngineConfig, ModelInfo
from engine.core.block_pool import blocks_for
from engine.errors import ModelError, SlowerPathError
from engine.kernels.reference import Kernels
from engine.model.fallback.runner import FallbackRunner, Mode
from engine.model.layers.fusion import fuse
from engine.model.layers.kv_cache import PAGED_ATTENTION, KvCache
from engine.model.layers.network import Network
from engine.model.loading import support
from engine.model.loading.checkpoint import Checkpoint
from engine.model.loading.device import choose_device, choose_dtype, choose_free_rows, choose_limits, tuned_kernels
from engine.model.loading.memory import NoRoomError, free_bytes, general_capacity, paged_blocks
from engine.model.loading.offload import move_all_but_projections
from engine.model.loading.probe import PROBE_BLOCKS, FallbackProbe, Probe, UnsuitablePathError, checked_runner
from engine.model.loading.warm_up import warm_up
from engine.model.paged.runner import PagedRunner
from engine.model.sampling.logits_processors.base import LogitsProcessor
from engine.model.sampling.logits_processors.bias import Bias
from engine.model.sampling.logits_processors.grammar import Grammar
from engine.model.sampling.logits_processors.penalties import Penalties
from engine.model.sampling.logits_processors.scores import BeamCandidates, LogprobsProcessor
from engine.text.tokenizer import load_tokenizer

_WEIGHTS_SHARE = 0.7  # of a device, which leaves a useful KV cache


@dataclass(frozen=True, slots=True)
class _Path:
    runner: PagedRunner | FallbackRunner
    blocks: int
    reason: str
    kernels: str = Kernels.name
    graphs: bool = False


def load_runner(config: EngineConfig) -> tuple[PagedRunner | FallbackRunner, ModelInfo]:
    _free_memory()
    loader = _Loader(config)
    try:
        return loader.load()
    except torch.OutOfMemoryError as error:
        cure = "lower max_sequences, step_tokens or the KV cache's size"
        raise loader.does_not_fit(f"{cure}. ({str(error).split('. If reserved')[0]})") from error
    except NoRoomError as error:
        if config.kv_cache_bytes:
            raise
        raise loader.does_not_fit(f"make room otherwise. {error}") from error


def check_weights(config: EngineConfig) -> None:
    """Raise ModelError if the checkpoint cannot stand in for the model's. This takes no memory on a GPU."""
    try:
        checkpoint = Checkpoint(config)
        # In its own dtype it is only mapped, so a machine's workers share one copy.
        checkpoint.load(checkpoint.config.dtype or torch.bfloat16, torch.device("cpu"))
    except ModelError:
        raise
    except Exception as error:  # Each of its files can be broken in a way of its own.
        cause = f"{type(error).__name__}: {str(error).strip():.300}".splitlines()[0]
        raise ModelError(f"Cannot load {config.weights!r}: {cause}") from error


class _Loader:
    def __init__(self, config: EngineConfig) -> None:
        if config.threads:
            torch.set_num_threads(config.threads)
        self._config = config
        self._device, self._warnings = choose_device(config)
        self._dtype = choose_dtype(config, self._device)
        self._checkpoint = Checkpoint(config)
        self._vocab_size = self._checkpoint.vocab_size
        context = support.context_tokens(config.model, self._checkpoint.config, config.max_model_len)
        self._limits = choose_limits(config, self._device, context)
        self._warnings += self._checkpoint.warnings()
        self._reading_s, self._flops = 0.0, (0, 0)
        self._weights, self._free_bytes = self._checkpoint.weight_count(), free_bytes(self._device)
        self._weight_bytes = self._weights * self._dtype.itemsize
        if config.quantize == "fp8":
            self._weight_bytes -= self._checkpoint.projection_weight_count() * (self._dtype.itemsize - 1)

    def does_not_fit(self, other_cure: str) -> ModelError:
        needed = self._weight_bytes
        stages = self._config.stages
        enough = max(stages + 1, math.ceil(needed * stages / (_WEIGHTS_SHARE * self._free_bytes)))
        return ModelError(
            f"{self._config.model} does not fit on {self._device}, where {self._free_bytes / 2**30:.1f} GiB are free:"
            f" {'its' if stages == 1 else 'one stage of its'} weights alone need {needed / 2**30:.1f} GiB."
            f" Split it over several devices with --stages {enough}, or {other_cure}"
        )

    def load(self) -> tuple[PagedRunner | FallbackRunner, ModelInfo]:
        if self._weight_bytes > self._free_bytes:
            raise self.does_not_fit("choose a smaller model.")
        started = time.monotonic()
        path = self._fastest_path()
        is_paged = isinstance(path.runner, PagedRunner)
        return path.runner, ModelInfo(
            revision=self._checkpoint.revision,
            device=str(self._device),
            dtype=str(self._dtype).removeprefix("torch."),
            kernels=path.kernels,
            graphs=path.graphs,
            vocab_size=self._vocab_size,
            context_tokens=self._limits.context_tokens,
            max_sequences=self._limits.sequences,
            step_tokens=self._limits.step_tokens,
            cache_blocks=path.blocks,
            warm_up_s=time.monotonic() - started - self._reading_s,
            eos_token_ids=self._checkpoint.eos_token_ids(),
            defaults=self._checkpoint.defaults(),
            warnings=tuple(self._warnings),
            path="paged" if is_paged else "general",
            path_reason=path.reason,
            quantize=self._config.quantize,
            stage_weights=(self._weights,),
            token_flops=self._flops[0],
            logit_flops=self._flops[1],
            free_rows=choose_free_rows(self._config, self._device) if is_paged else 0,
        )

    # In these methods, the next attempt begins after the `except` block. Within it, the error's traceback still holds
    # the failed attempt's copy of the model, and two copies may not fit.

    def _fastest_path(self) -> _Path:
        model = self._config.model
        try:
            return self._paged()
        except UnsuitablePathError as error:
            reason = str(error)
        if self._config.quantize:
            raise ModelError(f"{model} cannot be quantised, because {reason}. Leave quantize out.")
        if self._config.stages > 1:
            raise ModelError(f"Cannot split {model!r} into stages, because {reason}.")
        self._refuse_if_strict(f"it needs the general path, because {reason}")
        return self._general(reason)

    def _refuse_if_strict(self, fall: str) -> None:
        if self._config.strict:
            raise SlowerPathError(self._config.model, fall)

    def _fastest_trial(self) -> PagedRunner:
        """A paged runner with a tiny cache, on the tuned kernels if they are right for the model."""
        if reason := support.why_not_paged(self._checkpoint.config, self._limits.context_tokens):
            raise UnsuitablePathError(reason)
        if not self._checkpoint.uses_attention_interface():
            raise UnsuitablePathError("it does not use transformers' attention interface")
        tuned_fault = None
        if tuned := tuned_kernels(self._config, self._device, self._dtype):
            try:
                return self._trial(tuned)
            except UnsuitablePathError as error:
                tuned_fault = str(error)
            if self._config.quantize:
                raise UnsuitablePathError(f"then {tuned_fault}")
            self._refuse_if_strict(f"on the tuned kernels {tuned_fault}")
        elif self._config.kernels != "reference":
            self._refuse_if_strict(f"there are no tuned kernels for {self._dtype} on {self._device}")
        try:
            trial = self._trial(None)
        except UnsuitablePathError as error:
            raise UnsuitablePathError(f"over a paged cache {error}") from None
        if tuned_fault:
            model = self._config.model
            self._warnings.append(f"THE TUNED PATH IS OFF for {model}: {tuned_fault}. A far slower path runs.")
        return trial

    def _paged(self) -> _Path:
        trial = self._fastest_trial()
        _free_memory()
        network, probed, graphs = trial.network, trial.cache, trial.has_graphs
        inlet = None
        if self._config.stage:
            width = self._checkpoint.config.hidden_size
            inlet = torch.zeros(self._limits.step_tokens, width, dtype=self._dtype, device=self._device)
        if self._device.type == "cuda" or self._config.kernels == "triton":
            # Recording a graph runs each pass once without one, beside the graphs' own memory. So does this warm-up,
            # while `trial` holds its graphs. torch keeps the memory afterwards, so the cache's budget leaves it out.
            warm_up(
                PagedRunner(network, probed, self._limits, self._device, False, self._logits_processors()), self._limits
            )
        blocks = self._fit(paged_blocks(self._config, probed, self._device))
        del trial
        _free_memory()
        runner = PagedRunner(
            network, probed.resized(blocks), self._limits, self._device, graphs, self._logits_processors(), inlet
        )
        return _Path(
            runner, blocks, "all its layers attend, and there its logits match its own", probed.kernels.name, graphs
        )

    def _trial(self, tuned: Kernels | None) -> PagedRunner:
        """A checked runner with a tiny cache. It has graphs if they are wanted and right."""
        kernels = tuned or Kernels()
        model = self._read("eager")
        probe = Probe(model, self._vocab_size, self._limits, kernels)
        model.set_attn_implementation(PAGED_ATTENTION)
        if tuned:
            fuse(model, tuned)

        def attempt(graphs: bool) -> PagedRunner:
            cache = KvCache(kernels, PROBE_BLOCKS)
            return checked_runner(
                lambda: PagedRunner(Network(model), cache, probe.limits, self._device, graphs), probe.find_fault
            )

        wanted = self._device.type == "cuda" if self._config.graphs is None else self._config.graphs
        if not (tuned and wanted):
            return attempt(graphs=False)
        try:
            return attempt(graphs=True)
        except UnsuitablePathError as error:
            graphs_fault = str(error)
        without_graphs = attempt(graphs=False)
        self._refuse_if_strict(f"with graphs {graphs_fault}")
        self._warnings.append(f"GRAPHS ARE OFF for {self._config.model}: with them {graphs_fault}.")
        return without_graphs

    def _general(self, reason: str) -> _Path:
        config = self._checkpoint.config
        # transformers' default attention leaves the softcap out.
        model = self._read("eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None)
        probe = FallbackProbe(model, self._vocab_size, self._limits)
        if not probe.is_causal:
            raise support.cannot_run(self._config.model, "it is no causal model, since a token sees those after it")
        modes: list[Mode] = ["batched", "one at a time", "uncached"]
        for mode in modes[bool(support.why_not_batched(config, self._limits.context_tokens)) :]:
            try:
                trial = checked_runner(partial(FallbackRunner, model, mode, probe.slots), probe.find_fault)
            except UnsuitablePathError as error:
                fault = str(error)
                continue
            sequences, blocks = general_capacity(self._config, trial, self._limits, self._device)
            self._limits = replace(self._limits, sequences=sequences)
            runner = FallbackRunner(model, mode, sequences, self._logits_processors())
            return _Path(runner, self._fit(blocks), f"{reason}; sequences run {mode}")
        raise support.cannot_run(self._config.model, fault)

    def _read(self, attention: str | None) -> Any:
        _free_memory()
        started = time.monotonic()
        # Read straight to a GPU, a model gets one block of its full size there, of which quantising frees nothing.
        through_host = self._config.quantize == "fp8" and not self._config.random_weights
        model = self._checkpoint.load(self._dtype, torch.device("cpu") if through_host else self._device, attention)
        self._flops = support.flops(model)
        if through_host:
            move_all_but_projections(model, self._device)
        self._reading_s += time.monotonic() - started
        return model

    def _fit(self, blocks: int) -> int:
        """Hold the context to the cache, and the cache to what the batch can use."""
        if blocks * BLOCK_TOKENS < self._limits.context_tokens:
            self._limits = replace(self._limits, context_tokens=blocks * BLOCK_TOKENS)
            self._warnings.append(f"The KV cache holds {self._limits.context_tokens} tokens, so no job can be longer.")
        return min(blocks, (self._limits.sequences + 1) * blocks_for(self._limits.context_tokens))

    def _logits_processors(self) -> list[LogitsProcessor]:
        """In the order in which they act."""
        penalties = Penalties(self._limits.sequences, self._device)
        grammar = Grammar(partial(load_tokenizer, self._config), self._vocab_size)
        return [LogprobsProcessor(), BeamCandidates(), Bias(), penalties, grammar]


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
