"""What the host spends on a step and on a token, with a null model in place of the device."""

import gc
import pickle
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean, quantiles
from typing import Any

import torch
import typer
from torch import Tensor

from benchmarks.synthetic import save_shape, shape
from engine.config import EngineConfig
from engine.core.loop import Drawn
from engine.core.messages import Sampling, Submit
from engine.core.scheduler import Scheduler
from engine.kernels.inputs import SamplingBatch
from engine.kernels.reference import Kernels
from engine.model.layers.kv_cache import KvCache, PagedPass
from engine.model.layers.network import Network
from engine.model.paged.runner import Limits, PagedRunner
from engine.options import Options
from engine.results import Delta
from engine.text.generation import Event, Generation
from engine.text.request import ResolvedRequest
from engine.text.tokenizer import Tokenizer
from fleet.connection import connect
from fleet.queue.broker import connect_redis
from fleet.settings import Settings
from fleet.streams.frames import JobStream
from fleet.streams.publisher import Publisher

_VOCAB, _BLOCKS = 128256, 130_000
_STEPS_A_FRAME = 5  # of 10 ms


class _NullNetwork(Network):
    def __init__(self) -> None:
        pass

    def hidden_states(self, token_ids: Tensor, paged: PagedPass) -> Tensor:
        return token_ids[:, None]

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden


class _NullKernels(Kernels):
    needs_spans = True

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        return batch.keys[:, 0] % _VOCAB


def time_steps(jobs: list[Submit], sequences: int) -> tuple[list[float], list[bytes]]:
    """Seconds of each step with a full batch, from planning to the pickled report; and all the reports."""
    limits = Limits(sequences, 8192, 16384)
    runner = PagedRunner(_NullNetwork(), KvCache(_NullKernels(), _BLOCKS), limits, torch.device("cpu"), graphs=True)
    scheduler = Scheduler(_BLOCKS, sequences, limits.step_tokens)
    gc.freeze()  # as the step loop and the worker do once they have loaded
    for job in jobs:
        scheduler.submit(job)
    times, reports = [], []
    in_flight: Callable[[], Drawn] | None = None
    while not scheduler.idle:
        started = time.perf_counter()
        earlier = in_flight
        step = scheduler.plan()
        in_flight = runner.sample(step, runner.forward(step)) if step else None
        if earlier:
            scheduler.apply(*earlier())
        scheduler.expire()
        reports.append(pickle.dumps(scheduler.report()))
        if step and len(step.slots) + len(step.carried_slots) >= 0.95 * sequences:
            times.append(time.perf_counter() - started)
    gc.unfreeze()
    return times, reports


def time_text(jobs: list[Submit], reports: list[bytes], tokenizer: Tokenizer, publisher: Publisher) -> float:
    """Tokens/s from the pickled reports to frames in Redis, on one thread."""

    def listen(source: JobStream, event: Event) -> None:
        if isinstance(event, Delta):
            publisher.add(source, event)

    gc.freeze()
    options = Options(stop=("\n\nQ:",))
    started, tokens = time.perf_counter(), 0
    sources = [JobStream("run", f"job-{job.job_id}", job.job_id, 1) for job in jobs]
    open_jobs = {
        job.job_id: Generation(ResolvedRequest(job, options), tokenizer, partial(listen, source), None)
        for job, source in zip(jobs, sources, strict=True)
    }
    for number, message in enumerate(reports):
        report = pickle.loads(message)
        for job_id, index, token in report.tokens:
            open_jobs[job_id].add(index, token)
            tokens += 1
        for ended in report.ended:
            open_jobs.pop(ended.job_id).end(ended, "null")
        if number % _STEPS_A_FRAME == 0:
            publisher.flush()
    publisher.flush()
    seconds = time.perf_counter() - started
    gc.unfreeze()
    return tokens / seconds


def make_workloads(sequences: int) -> dict[str, list[Submit]]:
    rng = random.Random(0)
    eos = frozenset({_VOCAB})

    def job(job_id: int, prefix_tokens: int, own_tokens: int, n: int, max_tokens: int) -> Submit:
        prompt = (*range(prefix_tokens), *(rng.randrange(_VOCAB) for _ in range(own_tokens)))
        choices: Any = tuple((index, ()) for index in range(n))
        return Submit(job_id, prompt, choices, Sampling(0.8, 0, 0.95, job_id), max_tokens, eos)

    def distinct(prefix_tokens: int) -> list[Submit]:
        return [job(i, prefix_tokens, rng.randint(100, 1024), 1, rng.randint(100, 1024)) for i in range(3 * sequences)]

    def samples(prefix_tokens: int) -> list[Submit]:
        return [job(i, prefix_tokens, 60, 64, rng.randint(100, 140)) for i in range(sequences // 8)]

    return {
        "distinct prompts": distinct(0),
        "samples of a shared prefix": samples(700),
        "distinct prompts after a prefix of 7,000 tokens": distinct(7000),
        "samples of a prefix of 7,000 tokens": samples(7000),
    }


def main(sequences: int = 1024) -> None:
    torch.set_num_threads(1)
    workloads = make_workloads(sequences)
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = Tokenizer(EngineConfig(save_shape(Path(folder), shape("llama", _VOCAB, 64, 64, 1, (1, 1, 64)))))
        with connect(Settings(Path(folder, "home"), Settings.from_environment().cache)) as fleet:
            publisher = Publisher(connect_redis(fleet.redis_url))
            for name, jobs in workloads.items():
                times, reports = time_steps(jobs, sequences)
                print(
                    f"{name}: {mean(times) * 1e3:.2f} ms a step at {sequences} sequences (the 95th percentile"
                    f" {quantiles(times, n=20)[-1] * 1e3:.2f}); {time_text(jobs, reports, tokenizer, publisher):,.0f}"
                    " tokens/s through detokenising and framing"
                )


if __name__ == "__main__":
    typer.run(main)
