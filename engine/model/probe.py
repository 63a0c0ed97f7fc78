"""The check at load that a runner gives the model's own logits, and the reference's samples."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.config import BLOCK_TOKENS
from engine.core.messages import Sampling, Submit
from engine.core.scheduler import Scheduler
from engine.kernels.reference import Kernels
from engine.model.runner import Limits, Runner
from engine.model.sampler import Sampler
from engine.model.spans import LEAST_SHARED_BLOCKS, LEAST_SHARERS

PROBE_BLOCKS = 128
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.25}
_SAMPLINGS = (Sampling(0, 0, 1, 0), Sampling(1, 0, 1, 1), Sampling(2, 0, 0.5, 2), Sampling(2, 20, 0.9, 3))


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
        self._device, self._tolerance = model.device, _TOLERANCE[model.dtype]
        prompts = [prompt for case in self._cases for prompt in case.prompts]
        known = {p: model(torch.tensor([p], device=self._device), use_cache=False).logits[0, -1] for p in set(prompts)}
        self._expected = torch.stack([known[prompt].float() for prompt in prompts])

    @torch.inference_mode()
    def find_fault(self, runner: Runner) -> str | None:
        logits = torch.cat([self._logits(runner, case) for case in self._cases])
        if not runner.cache.layers:
            return "it does not use transformers' attention interface"
        spread = (self._expected - self._expected.mean(-1, keepdim=True)).norm(dim=-1)
        difference = float(((logits.float() - self._expected).norm(dim=-1) / spread).max())
        if not difference <= self._tolerance:
            return f"its logits differ from the model's by {difference:.2%}"
        if self._samples(runner.cache.kernels, logits) != self._samples(Kernels(), logits):
            return "its samples differ from the reference's"
        return None

    def _logits(self, runner: Runner, case: _Case) -> Tensor:
        scheduler = Scheduler(PROBE_BLOCKS, len(case.prompts), case.step_tokens)
        for job_id, prompt in enumerate(case.prompts):
            scheduler.submit(Submit(job_id, prompt, ((0, ()),), _SAMPLINGS[0], 1, frozenset()))
        states = []
        while step := scheduler.plan():
            states.append(runner.forward(step).states)
            scheduler.apply([0] * len(step.sample_slots))
        return runner.network.logits(torch.cat(states))

    def _samples(self, kernels: Kernels, logits: Tensor) -> list[int]:
        sampler, slots = Sampler(kernels, len(_SAMPLINGS), self._device), np.arange(len(_SAMPLINGS))
        sampler.admit(tuple((slot, sampling, 0) for slot, sampling in enumerate(_SAMPLINGS)))
        return sampler.sample(logits, slots % 2, slots, slots).tolist()
