"""Times one peer on one workload. This file runs in the peer's environment, so it imports nothing of Tokenmill.

Its arguments are the peer, the model, the threads and a JSON file of jobs, which it replaces with [tokens, seconds].
All peers compute in float32. Loading and a first, small job are not timed.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Jobs = list[dict[str, Any]]
Generate = Callable[[Jobs], int]

_CACHE_GIB, _STEP_TOKENS = 4, 512
_STATIC_BATCH = 32


def openvino(model: str, threads: int) -> Generate:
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
        "KV_CACHE_PRECISION": os.environ.get("OPENVINO_KV_PRECISION", "f32"),
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }
    pipeline = openvino_genai.ContinuousBatchingPipeline(converted, batching, "CPU", properties)

    def settings(job: dict[str, Any]) -> Any:
        drawn = {"temperature": job["temperature"], "top_p": job["top_p"], "num_return_sequences": job["n"]}
        drawn = drawn | {"do_sample": True} if job["temperature"] else {}
        return openvino_genai.GenerationConfig(max_new_tokens=job["max_tokens"], ignore_eos=True, **drawn)

    def generate(jobs: Jobs) -> int:
        answers = pipeline.generate([Tensor(np.array([job["prompt"]])) for job in jobs], list(map(settings, jobs)))
        return sum(len(choice) for answer in answers for choice in answer.m_generation_ids)

    return generate


def vllm(model: str, threads: int) -> Generate:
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

    return generate


def transformers(model: str, threads: int) -> Generate:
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

    return generate


PEERS = {peer.__name__: peer for peer in (openvino, vllm, transformers)}


def main(peer: str, model: str, threads: str, path: str) -> None:
    generate, jobs = PEERS[peer](model, int(threads)), json.loads(Path(path).read_bytes())
    generate([jobs[0] | {"prompt": list(range(100, 120)), "max_tokens": 4}])
    started = time.perf_counter()
    tokens = generate(jobs)
    Path(path).write_text(json.dumps([tokens, time.perf_counter() - started]))


if __name__ == "__main__":
    main(*sys.argv[1:])
