"""The engine's log-probabilities and greedy tokens against transformers'.

The limits are not fixed numbers. They are multiples of the error that transformers itself has at the engine's
precision, on the same tokens, so they hold for any model, dtype and card.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.machine import Machine
from benchmarks.gpu.oracle import Oracle, save_sharp_model
from benchmarks.gpu.scenarios import SCENARIOS, Scenario
from benchmarks.gpu.tasks import SkippedError
from engine.api import Engine
from engine.results import Result

_TOP = 8
_SCORED = {"logprobs": True, "top_logprobs": _TOP}
# Jobs take these in turn. One that scores its prompt shares no prefix, and one without scores has another sampler.
_KINDS: tuple[dict[str, Any], ...] = (_SCORED, _SCORED | {"prompt_logprobs": _TOP}, {})
_ERROR_FACTOR = 3
_SHORTFALL_FACTOR = 4


@dataclass(frozen=True, slots=True)
class Verdict:
    tokens: int
    error: float
    """The mean error of the log-probabilities in the worst prompt or output."""
    error_limit: float
    shortfall: float
    """How far the worst greedy token's logit is below the best."""
    shortfall_limit: float

    @property
    def agrees(self) -> bool:
        return self.error <= self.error_limit and self.shortfall <= self.shortfall_limit

    def __str__(self) -> str:
        return (
            f"Log-probabilities are off by {self.error:.4f} (limit {self.error_limit:.4f}). Of {self.tokens} greedy"
            f" tokens, the worst is {self.shortfall:.4f} below the best (limit {self.shortfall_limit:.4f})."
        )


def check(machine: Machine, name: str) -> Verdict:
    scenario = SCENARIOS[name](machine.smoke)
    if scenario.settings.get("quantize") == "fp8" and not machine.has_fp8:
        raise SkippedError("This machine has no fp8 product.")
    with contestants(machine, scenario) as (engine, oracle):
        verdict = compare(engine, oracle, scenario)
        load = engine.load
    print(verdict)
    print(f"{load.graph_steps} of {load.steps} steps ran in a graph. There were {load.preemptions} preemptions.")
    for warning in engine.info.warnings:
        print(warning)
    if not verdict.agrees:
        raise RuntimeError(f"The engine differs from transformers. {verdict}")
    if scenario.needs_preemption and not load.preemptions:
        raise RuntimeError("No sequence was preempted, so preemption was not checked.")
    return verdict


@contextmanager
def contestants(machine: Machine, scenario: Scenario) -> Iterator[tuple[Engine, Oracle]]:
    with tempfile.TemporaryDirectory(dir=machine.scratch) as folder:
        save_sharp_model(Path(folder), scenario.config, machine.dtype)
        oracle = Oracle(folder, machine.dtype, machine.device, fp8=scenario.settings.get("quantize") == "fp8")
        with machine.engine(folder, scenario.needs_graphs, **{"in_process": True, **scenario.settings}) as engine:
            yield engine, oracle


def compare(engine: Engine, oracle: Oracle, scenario: Scenario) -> Verdict:
    options = {"max_tokens": scenario.max_tokens, "temperature": 0, "ignore_eos": True, **scenario.options}
    handles = [engine.submit(prompt, **options, **kind) for prompt, kind in zip(scenario.prompts, cycle(_KINDS))]
    results = [handle.result() for handle in handles]
    errors, rounding_errors, shortfalls = [], [], []
    for prompt, result in zip(scenario.prompts, results, strict=True):
        output = list(result.choices[0].token_ids or ())
        if len(output) != scenario.max_tokens:
            raise RuntimeError(f"A job gave {len(output)} tokens instead of {scenario.max_tokens}: {result}")
        exact, rounded = oracle.logits(prompt + output[:-1])
        for rows, token_ids, found in _scores(result, len(prompt)):
            expected = exact[rows].log_softmax(-1).gather(1, token_ids)
            errors.append((found - expected).abs())
            rounding_errors.append((rounded[rows].log_softmax(-1).gather(1, token_ids) - expected).abs())
        processed = oracle.process(exact[len(prompt) - 1 :], prompt, output, scenario.options)
        shortfalls.append(processed.amax(-1) - processed[range(len(output)), output])
    return Verdict(
        tokens=len(results) * scenario.max_tokens,
        error=_largest([each.mean() for each in errors]),
        error_limit=_ERROR_FACTOR * _largest([each.mean() for each in rounding_errors]),
        shortfall=_largest(shortfalls),
        shortfall_limit=_SHORTFALL_FACTOR * _largest(rounding_errors),
    )


def _scores(result: Result, prompt_tokens: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For the prompt and the output, if scored: their rows of the logits, the likeliest tokens, and their scores."""
    of_prompt = slice(0, prompt_tokens - 1), (result.prompt_logprobs or ())[1:]
    of_output = slice(prompt_tokens - 1, None), result.choices[0].logprobs or ()
    for rows, entries in (of_prompt, of_output):
        if tops := [entry.top_logprobs for entry in entries if entry]:
            token_ids = torch.tensor([[each.token_id for each in top] for top in tops])
            yield rows, token_ids, torch.tensor([[each.logprob for each in top] for top in tops])


def _largest(tensors: list[Tensor]) -> float:
    """NaN, if any is."""
    return float(torch.stack([tensor.max() for tensor in tensors]).max())
