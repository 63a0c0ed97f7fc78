"""Times one peer on one workload. This file runs in the peer's environment, so it imports nothing of Tokenmill.

Its arguments are the peer, the model and the threads. It loads once, and then answers each line on stdin, a JSON file
of jobs, with a file that holds [tokens, seconds]. Each run has a cold prefix cache and a first, small job that is not
timed. Arithmetic and the KV cache are float32.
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

Jobs = list[dict[str, Any]]
Generate = Callable[[Jobs], int]
Fresh = Callable[[], Generate]
"""Forgets every prefix."""

_CACHE_GIB, _STEP_TOKENS = 4, 512
_STATIC_BATCH = 32


def openvino(model: str, threads: int) -> Fresh:
    import numpy as np
    import openvino_genai
    from openvino import Tensor

    converted = Path(sys.prefix, "converted", model.strip("/").replace("/", "--"))
    if not (converted / "openvino_model.xml").exists():
        export = ["export", "openvino", "-m", model, "--task", "text-generation-with-past", "--weight-format", "fp32"]
        subprocess.run([Path(sys.executable).with_name("optimum-cli"), *export, converted], check=True)
    batching = openvino_genai.SchedulerConfig()
    batching.enable_prefix_caching = True
    batching.cache_size, batching.max_num_batched_tokens = _CACHE_GIB, _STEP_TOKENS
    properties = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "KV_CACHE_PRECISION": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }

    def settings(job: dict[str, Any]) -> Any:
        drawn = {"temperature": job["temperature"], "top_p": job["top_p"], "num_return_sequences": job["n"]}
        drawn = drawn | {"do_sample": True} if job["temperature"] else {}
        return openvino_genai.GenerationConfig(max_new_tokens=job["max_tokens"], ignore_eos=True, **drawn)

    def generate(pipeline: Any, jobs: Jobs) -> int:
        answers = pipeline.generate([Tensor(np.array([job["prompt"]])) for job in jobs], list(map(settings, jobs)))
        return sum(len(choice) for answer in answers for choice in answer.m_generation_ids)

    return lambda: partial(generate, openvino_genai.ContinuousBatchingPipeline(converted, batching, "CPU", properties))


def vllm(model: str, threads: int) -> Fresh:
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:threads]))
    os.environ |= {"VLLM_CPU_KVCACHE_SPACE": str(_CACHE_GIB), "VLLM_CPU_OMP_THREADS_BIND": cores}
    os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
    from vllm import LLM, SamplingParams

    engine = LLM(model, dtype="float32", max_model_len=2048, enable_prefix_caching=True)

    def generate(jobs: Jobs) -> int:
        shared = ("max_tokens", "n", "temperature", "top_p")
        settings = [SamplingParams(ignore_eos=True, **{name: job[name] for name in shared}) for job in jobs]
        answers = engine.generate([{"prompt_token_ids": job["prompt"]} for job in jobs], settings, use_tqdm=False)
        return sum(len(choice.token_ids) for answer in answers for choice in answer.outputs)

    def fresh() -> Generate:
        if not engine.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache.")
        return generate

    return fresh


def transformers(model: str, threads: int) -> Fresh:
    """`generate` at its best: static batches of choices with similar output lengths."""
    import torch
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    network: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def generate(jobs: Jobs) -> int:
        choices = sorted((job for job in jobs for _ in range(job["n"])), key=lambda job: job["max_tokens"])
        for start in range(0, len(choices), _STATIC_BATCH):
            *_, last = batch = choices[start : start + _STATIC_BATCH]
            ids = pad_sequence([torch.tensor(job["prompt"]) for job in batch], True, -1, "left")
            drawn = {"temperature": last["temperature"], "top_p": last["top_p"], "top_k": 0}
            network.generate(
                ids.clamp(min=0),
                attention_mask=ids >= 0,
                max_new_tokens=last["max_tokens"],
                min_new_tokens=last["max_tokens"],
                do_sample=bool(last["temperature"]),
                **drawn if last["temperature"] else {},
            )
        return sum(job["max_tokens"] for job in choices)

    return lambda: generate


PEERS = {peer.__name__: peer for peer in (openvino, vllm, transformers)}


def _time(generate: Generate, jobs: Jobs) -> tuple[int, float]:
    generate([jobs[0] | {"prompt": list(range(100, 120)), "max_tokens": 4}])
    started = time.perf_counter()
    return generate(jobs), time.perf_counter() - started


def main(peer: str, model: str, threads: str) -> None:
    fresh = PEERS[peer](model, int(threads))
    for line in sys.stdin:
        path = Path(line.rstrip("\n"))
        path.write_text(json.dumps(_time(fresh(), json.loads(path.read_bytes()))))
        path.rename(path.with_suffix(".done"))


if __name__ == "__main__":
    main(*sys.argv[1:])
