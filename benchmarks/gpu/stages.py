"""The benchmark's parts. Each runs in a process of its own, which frees the device and can be cut short."""

import random
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from benchmarks.roofline import Peaks, measure_peaks
from benchmarks.synthetic import save_shape, shape
from benchmarks.workloads import Case
from engine.api import Engine

_PEER_CHOICES = 256
_CLOSE_LOGITS = {"float32": 1e-3, "bfloat16": 0.1}


@dataclass(frozen=True, slots=True)
class Machine:
    """Under `smoke`, the CPU with Triton's interpreter stands in for the card."""

    smoke: bool

    @property
    def device(self) -> str:
        return "cpu" if self.smoke else "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.smoke else torch.bfloat16

    def engine(self, folder: str, **settings: Any) -> Engine:
        if self.smoke:
            settings |= {"max_sequences": 4, "step_tokens": 32, "in_process": True, "kv_cache_bytes": 1 << 20}
        engine = Engine(folder, device=self.device, kernels="triton", graphs=True, **settings)
        if engine.info.kernels != "triton" or not engine.info.graphs:
            engine.close()
            raise RuntimeError(" ".join(engine.info.warnings))
        return engine


@dataclass(frozen=True, slots=True)
class Timing:
    seconds: float
    warm_up_s: float
    graph_share: float
    preemptions: int


def peaks(machine: Machine) -> tuple[str, Peaks]:
    name = "the CPU" if machine.smoke else torch.cuda.get_device_name()
    return name, measure_peaks(machine.device, machine.dtype, 256 if machine.smoke else 8192)


@torch.inference_mode()
def check(machine: Machine, case: Case) -> int:
    """Greedy tokens from a mixed batch must be the best, or as good as, by the model's own float32 logits."""
    config = case.config if machine.smoke else shape("llama", 4096, 512, 1024, 2, (8, 2, 64))
    rng, (jobs, most) = random.Random(0), (3, 3) if machine.smoke else (96, 48)
    stem = [rng.randrange(256) for _ in range(20 if machine.smoke else 300)]
    prompts = [stem * (i % 3 > 0) + [rng.randrange(256) for _ in range(rng.randint(1, 4 * most))] for i in range(jobs)]
    with tempfile.TemporaryDirectory() as folder:
        model: Any = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(save_shape(Path(folder), config)))
        model.to(machine.dtype).save_pretrained(folder)
        with machine.engine(folder, gpu_memory_fraction=0.5) as engine:
            handles = [engine.submit(prompt, max_tokens=most, temperature=0, ignore_eos=True) for prompt in prompts]
            outputs = [handle.result().choices[0].token_ids for handle in handles]
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    model.to(machine.device)
    for prompt, output in zip(prompts, outputs, strict=True):
        logits = model(torch.tensor([[*prompt, *output[:-1]]], device=machine.device)).logits[0, len(prompt) - 1 :]
        shortfall = float((logits.amax(-1) - logits[range(len(output)), list(output)]).max())
        if not shortfall <= _CLOSE_LOGITS[engine.info.dtype]:
            raise RuntimeError(f"a greedy token's logit is {shortfall:.3f} below the best")
    return sum(map(len, outputs))


def time_tokenmill(machine: Machine, case: Case) -> Timing:
    """From the first submission to the last result, with detokenising."""
    with tempfile.TemporaryDirectory() as folder:
        with machine.engine(save_shape(Path(folder), case.config), random_weights=True) as engine:
            started = time.perf_counter()
            handles = [engine.submit(job.prompt, **job.options) for job in case.jobs]
            tokens = sum(handle.result().usage.completion_tokens for handle in handles)
            seconds, load = time.perf_counter() - started, engine.load
        if tokens != case.output_tokens:
            raise RuntimeError(f"{tokens} tokens were generated instead of {case.output_tokens}")
        return Timing(seconds, engine.info.warm_up_s, load.graph_steps / load.steps, load.preemptions)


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
