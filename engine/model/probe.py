"""The check at load that the paged path gives the model's own logits."""

from typing import Any

import torch
from torch import Tensor

from engine.core.messages import Sampling, Submit
from engine.core.scheduler import Scheduler
from engine.model.cache import KvCache
from engine.model.runner import Runner

# Two sequences that share steps, cross block boundaries, and are cut by the budget so that the cache is read.
_LENGTHS, _STEP_TOKENS = (21, 35), 17
PROBE_BLOCKS = 8
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.25}


class Probe:
    """Made from the model as transformers loaded it, before any module is swapped."""

    def __init__(self, model: Any, vocab_size: int, context_tokens: int) -> None:
        generator = torch.Generator().manual_seed(0)
        self._device, self._tolerance = model.device, _TOLERANCE[model.dtype]
        prompts = [torch.randint(vocab_size, (min(n, context_tokens),), generator=generator) for n in _LENGTHS]
        self._prompts = [tuple(prompt.tolist()) for prompt in prompts]
        with torch.inference_mode():
            outputs = [model(prompt[None].to(self._device), use_cache=False) for prompt in prompts]
        self._expected = torch.stack([output.logits[0, -1].float() for output in outputs])

    def find_fault(self, model: Any, cache: KvCache) -> str | None:
        try:
            logits = self._paged_logits(model, cache)
        except Exception as error:  # A model that does not fit the paged path can fail in any way.
            return f"it fails with {type(error).__name__}: {error}"
        if not cache.layers:
            return "it does not use transformers' attention interface"
        spread = (self._expected - self._expected.mean(-1, keepdim=True)).norm()
        difference = float((logits - self._expected).norm() / spread)
        return None if difference <= self._tolerance else f"its logits differ from the model's by {difference:.2%}"

    def _paged_logits(self, model: Any, cache: KvCache) -> Tensor:
        runner = Runner(model, cache, len(_LENGTHS), max(_LENGTHS) + 1, self._device)
        scheduler = Scheduler(cache.blocks, len(_LENGTHS), _STEP_TOKENS)
        for job_id, prompt in enumerate(self._prompts):
            scheduler.submit(Submit(job_id, prompt, ((0, ()),), Sampling(0, 0, 1, 0), 1, frozenset()))
        rows = []
        while step := scheduler.plan():
            logits = runner.forward(step)
            rows.append(logits.values.float())
            scheduler.apply(runner.sample(step, logits)())
        return torch.cat(rows)
