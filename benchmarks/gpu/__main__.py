"""Measures output tokens/s on a GPU for three models, beside the GPU's roofline and transformers.

It first checks the engine's logits. Each measurement runs in its own process, on random weights, and the whole command
takes at most eight minutes.

    python -m benchmarks.gpu [--smoke]
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from benchmarks.gpu import logits, throughput
from benchmarks.gpu.cases import cases
from benchmarks.gpu.machine import Machine, describe_peaks, prepare_environment, require_gpu
from benchmarks.gpu.tasks import prepare_forked_process

T = TypeVar("T")

_TOTAL_S = 450  # With the start and the end of the command, this makes eight minutes.
_MEASUREMENT_S = 150


class _IsolatedRunner:
    """Runs functions one after another, each in a new process, under one deadline for them all."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + _TOTAL_S
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([logits.__name__, throughput.__name__])

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def run(self, label: str, work: Callable[[], T], limit_s: float = _MEASUREMENT_S) -> T | None:
        """Return the result of `work`. If it fails or takes too long, say so and return None."""
        with self._context.Pool(1, initializer=prepare_forked_process) as pool:
            try:
                return pool.apply_async(work).get(timeout=min(limit_s, self.seconds_left))
            except multiprocessing.TimeoutError:
                print(f"{label}: did not end in time", flush=True)
            except Exception as error:
                print(f"{label}: FAILED: {error}", flush=True)
        return None


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu", description="Measure output tokens/s on a GPU, beside transformers."
    )
    parser.add_argument("--smoke", action="store_true", help="Run at a tiny size, on the CPU.")
    smoke = parser.parse_args().smoke
    if not smoke:
        require_gpu()
    prepare_environment(smoke)
    with tempfile.TemporaryDirectory() as scratch:
        _run_benchmark(Machine(smoke, Path(scratch)))


def _run_benchmark(machine: Machine) -> None:
    """Exit with status 1 if a measurement of Tokenmill fails. A failure of transformers is only reported."""
    runner = _IsolatedRunner()
    all_cases = cases(machine.smoke)

    comparison = runner.run("Correctness", partial(logits.check, machine, "Llama"))
    if comparison is None:
        raise SystemExit(1)
    peaks = runner.run("Peaks", machine.peaks)
    if peaks is None:
        raise SystemExit(1)
    device_name = "the CPU" if machine.smoke else machine.card.name
    print(f"Correctness: {comparison.tokens} greedy tokens agree with transformers.")
    print(f"On {device_name}: {describe_peaks(peaks)}.", flush=True)

    failed = False
    for case in all_cases:
        timing = runner.run(case.name, partial(throughput.time_tokenmill, machine, case))
        if timing is None:
            failed = True
        else:
            print(throughput.describe_timing(machine, case, timing), flush=True)

    # transformers comes last, and its cases share the time that is left.
    for index, case in enumerate(all_cases):
        label = f"{case.name}, transformers"
        limit_s = runner.seconds_left / (len(all_cases) - index)
        tokens_per_s = runner.run(label, partial(throughput.time_transformers, machine, case), limit_s)
        if tokens_per_s:
            print(f"{label}: {tokens_per_s:,.0f} tokens/s", flush=True)
    if failed:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
