"""The check at load that a runner gives the model's own logits, and the reference's samples."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from engine.config import BLOCK_TOKENS
from engine.core.messages import Sampling, Submit
from engine.core.scheduler import Scheduler
from engine.core.step import StepDraft
from engine.kernels.reference import Kernels
from engine.model.fallback.runner import FallbackRunner
from engine.model.paged.inputs import integers
from engine.model.paged.prefixes import LEAST_SHARED_BLOCKS, LEAST_SHARERS
from engine.model.paged.runner import Limits, PagedRunner
from engine.model.sampling.sampler import Hidden, Sampler

T = TypeVar("T")

PROBE_BLOCKS = 128
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.25}
_QUANTIZED = 0.5  # This finds a broken kernel. The loss of quality is for `benchmarks.perplexity` to tell.
_SAMPLINGS = (Sampling(0, 0, 1, 0), Sampling(1, 0, 1, 1, 0.05), Sampling(2, 0, 0.5, 2), Sampling(2, 20, 0.9, 3))


class UnsuitablePathError(Exception):
    """A model cannot run in the way that was tried. The message is a clause that can follow "because"."""


@dataclass(frozen=True, slots=True)
class _Case:
    prompts: list[tuple[int, ...]]
    step_tokens: int


class Probe:
    """Made from the model as transformers loaded it, before any module is swapped."""

    @torch.inference_mode()
    def __init__(self, model: Any, vocab_size: int, limits: Limits, kernels: Kernels) -> None:
        rng = np.random.default_rng(0)

        def prompt(length: int) -> tuple[int, ...]:
            return tuple(rng.integers(vocab_size, size=min(length, limits.context_tokens - 1)).tolist())

        # Sequences that share steps, cross blocks, and are cut so that the cache is read, in the end by one token.
        self._cases = [_Case([prompt(21), prompt(31)], 17)]
        if kernels.needs_spans and limits.sequences >= LEAST_SHARERS:
            stem = prompt(LEAST_SHARED_BLOCKS * BLOCK_TOKENS)
            self._cases.append(_Case([(*stem, i % 2) for i in range(LEAST_SHARERS + 1)], 256))
        last = self._cases[-1]
        self.limits = Limits(
            max(limits.sequences, len(last.prompts)), max(limits.step_tokens, last.step_tokens), limits.context_tokens
        )
        """The runner's, widened where the probe needs more."""
        self._device, self._tolerance = model.device, _QUANTIZED if kernels.quantize else _TOLERANCE[model.dtype]
        prompts = [prompt for case in self._cases for prompt in case.prompts]
        known = {p: model(torch.tensor([p], device=self._device), use_cache=False).logits[0, -1] for p in set(prompts)}
        self._expected = torch.stack([known[prompt].float() for prompt in prompts])

    @torch.inference_mode()
    def find_fault(self, runner: PagedRunner) -> str | None:
        logits = torch.cat([self._logits(runner, case) for case in self._cases])
        if not runner.cache.layers:
            return "it does not use transformers' attention interface"
        if fault := _difference(logits, self._expected, self._tolerance):
            return fault
        if self._samples(runner.cache.kernels, logits) != self._samples(Kernels(), logits):
            return "its samples differ from the reference's"
        return None

    def _logits(self, runner: PagedRunner, case: _Case) -> Tensor:
        scheduler = Scheduler(PROBE_BLOCKS, len(case.prompts), case.step_tokens)
        for job_id, prompt in enumerate(case.prompts):
            scheduler.submit(Submit(job_id, prompt, ((0, ()),), _SAMPLINGS[0], 1, frozenset()))
        states = []
        while step := scheduler.plan():
            states.append(runner.forward(step).states)
            scheduler.apply([0] * len(step.sample_slots))
        return runner.network.logits(torch.cat(states))

    def _samples(self, kernels: Kernels, logits: Tensor) -> list[int]:
        draft, slots = StepDraft(logit_rows=[0, 1]), range(len(_SAMPLINGS))
        draft.admitted += [(slot, _SAMPLINGS[slot], 0) for slot in slots]
        draft.sample_slots, draft.sample_rows = list(slots), [slot * 2 // len(slots) for slot in slots]
        sampler = Sampler(lambda states: states, kernels, len(slots), self._device)
        return sampler.sample(draft.freeze(), Hidden(logits[:2], integers(()), np.arange(2)))()[0]


class FallbackProbe:
    """Sequences of unlike lengths go on a token at a time, and one of them sits a step out."""

    slots = 3
    _STEPS = ((0, 1, 2), (0, 1, 2), (0, 2), (1,), (0, 1, 2))

    @torch.inference_mode()
    def __init__(self, model: Any, vocab_size: int, limits: Limits) -> None:
        def logits(tokens: list[int]) -> Tensor:
            found: Tensor = model(torch.tensor([tokens], device=model.device), use_cache=False).logits[0]
            return found.float()

        rng, self._tolerance = np.random.default_rng(0), _TOLERANCE[model.dtype]
        self._prompt_lengths = [max(1, min(length, limits.context_tokens - 5)) for length in (21, 3, 12)]
        self._tokens = [rng.integers(vocab_size, size=length + 4).tolist() for length in self._prompt_lengths]
        self._expected = [logits(tokens) for tokens in self._tokens]
        other_ending = logits([self._tokens[1][0], *self._tokens[0][: len(self._tokens[1]) - 1]])
        self.is_causal = not _difference(other_ending[:1], self._expected[1][:1], self._tolerance / 4)

    @torch.inference_mode()
    def find_fault(self, runner: FallbackRunner) -> str | None:
        computed = [0] * self.slots
        for slots in ((0, 1, 2), *self._STEPS):
            draft, expected = StepDraft(), []
            for slot in slots:
                start = computed[slot]
                computed[slot] = start + 1 if start else self._prompt_lengths[slot]
                draft.add_tokens(slot, start, self._tokens[slot][start : computed[slot]])
                draft.add_logits()
                expected.append(self._expected[slot][computed[slot] - 1])
            if fault := _difference(runner.forward(draft.freeze()).states, torch.stack(expected), self._tolerance):
                return fault
        return None


def checked_runner(make: Callable[[], T], find_fault: Callable[[T], str | None]) -> T:
    """Make a runner and probe it. Raise UnsuitablePathError if it fails or gives wrong results."""
    try:
        runner = make()
        fault = find_fault(runner)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A model or a compiler that does not fit the path can fail in any way.
        fault = f"it fails with {type(error).__name__}: {str(error).strip()[-400:]}"
    if fault:
        raise UnsuitablePathError(fault)
    return runner


def _difference(logits: Tensor, expected: Tensor, tolerance: float) -> str | None:
    possible = expected > -1e9  # Some models ban tokens outright.
    logits, expected = logits.float().where(possible, 0), expected.where(possible, 0)
    spread = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1)
    difference = float(((logits - expected).norm(dim=-1) / spread).max())
    return None if difference <= tolerance else f"its logits differ from the model's by {difference:.2%}"
