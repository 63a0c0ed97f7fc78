"""Plants faults in attention, to show that the checks of the kernels and of the logits can fail."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks import kernel_checks
from benchmarks.gpu import logits, scenarios
from benchmarks.gpu.machine import Machine
from engine.config import BLOCK_TOKENS
from engine.kernels.gpu.kernels import TritonKernels
from engine.kernels.inputs import AttentionMetadata, AttentionSpec, Pages

Fault = Callable[[AttentionMetadata, AttentionSpec], tuple[AttentionMetadata, AttentionSpec]]


def _wrong_scale(batch: AttentionMetadata, spec: AttentionSpec) -> tuple[AttentionMetadata, AttentionSpec]:
    """The slip of a softmax in base 2."""
    return batch, replace(spec, scale=spec.scale * math.log(2))


def _dropped_tile(batch: AttentionMetadata, spec: AttentionSpec) -> tuple[AttentionMetadata, AttentionSpec]:
    """The later spans of a prompt skip their first 16 keys, which is the smallest tile."""
    assert batch.spans
    table = batch.spans.runs.table.clone()
    first_positions = batch.positions[batch.spans.order[table[:, 0]]]
    table[:, 3] = torch.where(first_positions >= BLOCK_TOKENS, BLOCK_TOKENS, 0)
    return replace(batch, spans=replace(batch.spans, runs=replace(batch.spans.runs, table=table))), spec


def _shifted_position(batch: AttentionMetadata, spec: AttentionSpec) -> tuple[AttentionMetadata, AttentionSpec]:
    """Each token is taken for the one before it, and so does not see itself."""
    return replace(batch, positions=(batch.positions - 1).clamp(min=0)), spec


FAULTS: dict[str, Fault] = {
    "A wrong softmax scale": _wrong_scale,
    "A dropped key tile": _dropped_tile,
    "A shifted position": _shifted_position,
}


@contextmanager
def _planted(fault: Fault) -> Iterator[None]:
    attend = TritonKernels.attend

    def faulty(
        self: TritonKernels, query: Tensor, pages: Pages, batch: AttentionMetadata, spec: AttentionSpec
    ) -> Tensor:
        return attend(self, query, pages, *fault(batch, spec))

    with patch.object(TritonKernels, "attend", faulty):
        yield


def check_kernel_gate(machine: Machine) -> None:
    def check() -> None:
        if machine.smoke:  # The interpreter's time grows with the tokens.
            kernel_checks.check_attention(machine.kernels(), (2, 1, 16, 16), {}, machine.dtype, steps=({0: 20}, {0: 9}))
        else:
            kernel_checks.check_long_sequence(machine.kernels(), (32, 8, 64, 64), {}, machine.dtype, machine.device)

    check()
    for name, fault in FAULTS.items():
        try:
            with _planted(fault):
                check()
        except AssertionError:
            print(f"{name} is caught.")
        else:
            raise RuntimeError(f"{name} is not caught.")


def check_logit_gate(machine: Machine) -> None:
    """The faults are planted after the engine's own check at load, so it runs without graphs."""
    plain = scenarios.llama(machine.smoke)
    plain = replace(plain, settings=plain.settings | {"graphs": False}, needs_graphs=False)
    with logits.contestants(machine, plain) as (engine, oracle):
        verdict = logits.compare(engine, oracle, plain)
        if not verdict.agrees:
            raise RuntimeError(f"The engine differs from transformers without any fault. {verdict}")
        for seed, (name, fault) in enumerate(FAULTS.items(), start=1):
            uncached = replace(plain, prompts=scenarios.mixed_prompts(machine.smoke, seed))
            with _planted(fault):
                verdict = logits.compare(engine, oracle, uncached)
            if verdict.agrees:
                raise RuntimeError(f"{name} is not caught. {verdict}")
            print(f"{name} is caught. {verdict}")
