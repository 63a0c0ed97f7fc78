"""Times OpenVINO, vLLM or transformers on workloads, for the throughput benchmark.

This file runs in the peer's own virtual environment, so it imports nothing of Tokenmill:

    python peer.py PEER MODEL THREADS

It loads the model once. Each line on stdin then names a JSON file of jobs, which it replaces with a `.done` file that
holds the tokens and the seconds. Each workload starts with a cold prefix cache and one small job that is not timed.
Arithmetic and the KV cache are float32.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

Job = dict[str, Any]
Generate = Callable[[list[Job]], int]
"""Runs the jobs, and returns how many tokens they generated."""
ColdStart = Callable[[], Generate]
"""Returns a `Generate` whose prefix cache is empty."""

WARM_UP_PROMPT = list(range(100, 120))
WARM_UP_TOKENS = 4

_CACHE_GIB = 4
_STEP_TOKENS = 512
_STATIC_BATCH_SIZE = 32
_PADDING = -1


def load_openvino(model: str, threads: int) -> ColdStart:
    """Use OpenVINO's continuous batching. The model is converted once, and kept in the peer's environment."""
    import numpy as np
    import openvino_genai
    from openvino import Tensor

    converted = Path(sys.prefix, "converted", model.strip("/").replace("/", "--"))
    if not (converted / "openvino_model.xml").exists():
        optimum = Path(sys.executable).with_name("optimum-cli")
        flags = ["-m", model, "--task", "text-generation-with-past", "--weight-format", "fp32"]
        subprocess.run([optimum, "export", "openvino", *flags, converted], check=True)

    scheduler_config = openvino_genai.SchedulerConfig()
    scheduler_config.enable_prefix_caching = True
    scheduler_config.cache_size = _CACHE_GIB
    scheduler_config.max_num_batched_tokens = _STEP_TOKENS
    properties = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "KV_CACHE_PRECISION": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }

    def generation_config(job: Job) -> Any:
        sampling = {}
        if job["temperature"]:
            sampling = {
                "temperature": job["temperature"],
                "top_p": job["top_p"],
                "num_return_sequences": job["n"],
                "do_sample": True,
            }
        return openvino_genai.GenerationConfig(max_new_tokens=job["max_tokens"], ignore_eos=True, **sampling)

    def generate(pipeline: Any, jobs: list[Job]) -> int:
        prompts = [Tensor(np.array([job["prompt"]])) for job in jobs]
        configs = [generation_config(job) for job in jobs]
        tokens = 0
        for result in pipeline.generate(prompts, configs):
            tokens += sum(len(token_ids) for token_ids in result.m_generation_ids)
        return tokens

    def cold_start() -> Generate:
        pipeline = openvino_genai.ContinuousBatchingPipeline(converted, scheduler_config, "CPU", properties)
        return partial(generate, pipeline)

    return cold_start


def load_vllm(model: str, threads: int) -> ColdStart:
    """Use vLLM's CPU backend, bound to the first cores that this process may use."""
    cores = sorted(os.sched_getaffinity(0))[:threads]
    os.environ["VLLM_CPU_KVCACHE_SPACE"] = str(_CACHE_GIB)
    os.environ["VLLM_CPU_OMP_THREADS_BIND"] = ",".join(str(core) for core in cores)
    os.environ["VLLM_HOST_IP"] = "127.0.0.1"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    from vllm import LLM, SamplingParams

    engine = LLM(model, dtype="float32", max_model_len=2048, enable_prefix_caching=True)

    def sampling_params(job: Job) -> Any:
        return SamplingParams(
            ignore_eos=True,
            max_tokens=job["max_tokens"],
            n=job["n"],
            temperature=job["temperature"],
            top_p=job["top_p"],
        )

    def generate(jobs: list[Job]) -> int:
        prompts = [{"prompt_token_ids": job["prompt"]} for job in jobs]
        params = [sampling_params(job) for job in jobs]
        tokens = 0
        for result in engine.generate(prompts, params, use_tqdm=False):
            tokens += sum(len(choice.token_ids) for choice in result.outputs)
        return tokens

    def cold_start() -> Generate:
        if not engine.reset_prefix_cache():
            raise RuntimeError("vLLM did not reset its prefix cache, so the comparison would not be fair.")
        return generate

    return cold_start


def load_transformers(model: str, threads: int) -> ColdStart:
    """Use transformers' `generate` at its best: on static batches of choices with similar output lengths."""
    import torch
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    network: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def generate_batch(batch: list[Job]) -> None:
        longest = batch[-1]
        prompts = [torch.tensor(job["prompt"]) for job in batch]
        token_ids = pad_sequence(prompts, batch_first=True, padding_value=_PADDING, padding_side="left")
        sampling = {}
        if longest["temperature"]:
            sampling = {"temperature": longest["temperature"], "top_p": longest["top_p"], "top_k": 0}
        network.generate(
            token_ids.clamp(min=0),
            attention_mask=token_ids != _PADDING,
            max_new_tokens=longest["max_tokens"],
            min_new_tokens=longest["max_tokens"],
            do_sample=bool(sampling),
            **sampling,
        )

    def generate(jobs: list[Job]) -> int:
        choices = []
        for job in jobs:
            choices += [job] * job["n"]
        choices.sort(key=lambda choice: choice["max_tokens"])
        for start in range(0, len(choices), _STATIC_BATCH_SIZE):
            generate_batch(choices[start : start + _STATIC_BATCH_SIZE])
        return sum(choice["max_tokens"] for choice in choices)

    return lambda: generate  # It has no prefix cache.


PEERS = {"openvino": load_openvino, "vllm": load_vllm, "transformers": load_transformers}


def _time_jobs(generate: Generate, jobs: list[Job]) -> dict[str, float]:
    warm_up_job = jobs[0] | {"prompt": WARM_UP_PROMPT, "max_tokens": WARM_UP_TOKENS}
    generate([warm_up_job])
    started = time.perf_counter()
    tokens = generate(jobs)
    return {"tokens": tokens, "seconds": time.perf_counter() - started}


def main() -> None:
    peer, model, threads = sys.argv[1:]
    cold_start = PEERS[peer](model, int(threads))
    for line in sys.stdin:
        path = Path(line.rstrip("\n"))
        jobs = json.loads(path.read_bytes())
        result = _time_jobs(cold_start(), jobs)
        # The rename comes last, so that the benchmark never reads half a result.
        path.write_text(json.dumps(result))
        path.rename(path.with_suffix(".done"))


if __name__ == "__main__":
    main()
