"""`transformers.generate` at its best: static batches of jobs with similar output lengths."""

import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.workloads import Row

_BATCH = 32


def time_generate(name: str, rows: list[Row]) -> float:
    """Seconds, without loading, tokenising and one warm-up."""
    tokenizer: Any = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    choices = sorted((row for row in rows for _ in range(row.get("n", 1))), key=lambda row: row["max_tokens"])
    calls = []
    for start in range(0, len(choices), _BATCH):
        batch = choices[start : start + _BATCH]
        inputs = tokenizer.apply_chat_template(
            [row["messages"] for row in batch], add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        last = batch[-1]
        call = {**inputs, "max_new_tokens": last["max_tokens"], "min_new_tokens": last["max_tokens"]}
        if last["temperature"]:
            call |= {"do_sample": True, "temperature": last["temperature"], "top_p": last.get("top_p", 1), "top_k": 0}
        calls.append({"do_sample": False} | call)
    model.generate(torch.arange(100, 120)[None], attention_mask=torch.ones(1, 20), max_new_tokens=4)
    started = time.perf_counter()
    for call in calls:
        model.generate(**call)
    return time.perf_counter() - started
