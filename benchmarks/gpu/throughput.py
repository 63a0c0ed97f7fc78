"""A case's output tokens/s, by Tokenmill and by transformers, and where one step's time goes."""

import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from benchmarks.gpu.cases import cases
from benchmarks.gpu.machine import Machine
from benchmarks.roofline import roofline_s
from benchmarks.synthetic import save_shape
from benchmarks.workloads import Case
from engine.config import EngineConfig
from engine.core.messages import Sampling, Submit
from engine.core.scheduler import Scheduler
from engine.core.step import Step
from engine.model.loading.loader import load_runner

_PEER_CHOICES = 256
# The profiled step comes after so many steps or seconds, whichever is less.
_STEPS_BEFORE_PROFILE, _SECONDS_BEFORE_PROFILE = 64, 3
_PROFILE_LINES = 12


@dataclass(frozen=True, slots=True)
class Timing:
    seconds: float
    warm_up_s: float
    steps: int
    graph_steps: int
    preemptions: int


def time_and_profile(machine: Machine, case_index: int) -> None:
    case = cases(machine.smoke)[case_index]
    timing = time_tokenmill(machine, case)
    print(describe_timing(machine, case, timing))
    print(f"A step took {timing.seconds / timing.steps * 1e3:.1f} ms on average.")
    profile_step(machine, case)


def describe_timing(machine: Machine, case: Case, timing: Timing) -> str:
    share = roofline_s(case, machine.dtype.itemsize, machine.peaks()) / timing.seconds
    return (
        f"{case.name}: {case.output_tokens / timing.seconds:,.0f} tokens/s, {share:.0%} of the roofline (target on an"
        f" H100: {case.target}); {timing.graph_steps / timing.steps:.0%} of steps in a graph,"
        f" {timing.preemptions} preemptions, warm-up {timing.warm_up_s:.0f} s"
    )


def time_tokenmill(machine: Machine, case: Case) -> Timing:
    """From the first submission to the last result, with detokenising."""
    with tempfile.TemporaryDirectory() as folder:
        model = save_shape(Path(folder), case.config)
        with machine.engine(model, random_weights=True, in_process=machine.smoke) as engine:
            started = time.perf_counter()
            handles = [engine.submit(job.prompt, **job.options) for job in case.jobs]
            tokens = sum(handle.result().usage.completion_tokens for handle in handles)
            seconds, load = time.perf_counter() - started, engine.load
        if tokens != case.output_tokens:
            raise RuntimeError(f"{tokens} tokens were generated instead of {case.output_tokens}")
        return Timing(seconds, engine.info.warm_up_s, load.steps, load.graph_steps, load.preemptions)


def profile_step(machine: Machine, case: Case) -> None:
    """Print the device's time in each kernel. Graphs would hold the same kernels, and take long to record."""
    with tempfile.TemporaryDirectory() as folder:
        settings = machine.engine_settings(random_weights=True, graphs=False)
        runner: Any
        runner, info = load_runner(EngineConfig(save_shape(Path(folder), case.config), **settings))
    scheduler = Scheduler(info.cache_blocks, info.max_sequences, info.step_tokens)
    for job_id, job in enumerate(case.jobs):
        sampling = Sampling(job.temperature, 0, job.top_p, seed=job_id)
        choices = tuple((index, ()) for index in range(job.n))
        scheduler.submit(Submit(job_id, job.prompt, choices, sampling, job.max_tokens, frozenset()))

    def run_step() -> Step:
        step = scheduler.plan()
        if step is None:
            raise RuntimeError("The case ended before its step was profiled.")
        scheduler.apply(*runner.sample(step, runner.forward(step))())
        return step

    started = time.monotonic()
    for _ in range(1 if machine.smoke else _STEPS_BEFORE_PROFILE):
        if time.monotonic() - started < _SECONDS_BEFORE_PROFILE:
            run_step()
    with profile(activities=[ProfilerActivity.CPU if machine.smoke else ProfilerActivity.CUDA]) as profiler:
        step = run_step()
    rows = [
        (event.self_cpu_time_total if machine.smoke else event.self_device_time_total, event.count, event.key)
        for event in profiler.key_averages()
    ]
    total_us = sum(row[0] for row in rows)
    if not total_us:
        raise RuntimeError("torch's profiler saw no kernel. It needs NVIDIA's CUPTI, which some sandboxes forbid.")
    tokens = len(step.token_ids)
    print(f"The kernels of a step with {tokens} tokens in {len(step.slots)} sequences took {total_us / 1e3:.2f} ms:")
    for microseconds, calls, name in sorted(rows, reverse=True)[:_PROFILE_LINES]:
        print(f"{microseconds / total_us:6.1%} {microseconds:8,.0f} us {calls:4} calls  {name[:90]}")


def time_transformers(machine: Machine, case: Case) -> float:
    """Tokens/s of transformers' continuous batching, on the first choices only, since all would take too long."""
    choices = [replace(job, n=1) for job in case.jobs for _ in range(job.n)][:_PEER_CHOICES]
    with torch.device(machine.device):
        config = AutoConfig.for_model(**case.config)
        model: Any = AutoModelForCausalLM.from_config(config, dtype=machine.dtype, attn_implementation="sdpa").eval()
    first = choices[0]
    sampling: dict[str, Any] = {"temperature": first.temperature, "top_p": first.top_p, "top_k": 0}
    generation = GenerationConfig(
        do_sample=bool(first.temperature), eos_token_id=-1, max_new_tokens=1024, **sampling if first.temperature else {}
    )
    batching = ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=64) if machine.smoke else None
    with model.continuous_batching_context_manager(generation, continuous_batching_config=batching) as manager:
        started = time.perf_counter()
        for job in choices:
            manager.add_request(list(job.prompt), max_new_tokens=job.max_tokens)
        tokens = sum(len(manager.get_result(timeout=60).generated_tokens) for _ in choices)
        return tokens / (time.perf_counter() - started)
