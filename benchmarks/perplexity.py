"""Measures the quality that quantisation loses, as the rise in a model's perplexity.

The engine scores paragraphs of Python's language reference twice: without quantisation, and with it.

    python -m benchmarks.perplexity --quantize int8
"""

import math
from statistics import fmean
from typing import Any

import typer

from benchmarks.workloads import DEFAULT_MODEL, english_paragraphs
from engine import Engine
from fleet.settings import Settings


def main(model: str = DEFAULT_MODEL, quantize: str = "int8", paragraphs: int = 80) -> None:
    texts = english_paragraphs()[:paragraphs]
    logprobs = _prompt_logprobs(model, texts)
    unquantised = _perplexity(logprobs)
    quantised = _perplexity(_prompt_logprobs(model, texts, quantize=quantize))
    rise = quantised / unquantised - 1
    print(f"Over {len(logprobs):,} tokens: {unquantised:.2f}, and with {quantize} {quantised:.2f} ({rise:+.1%})")


def _prompt_logprobs(model: str, texts: list[str], **settings: Any) -> list[float]:
    """Return the log-probability of every token in the texts, except each text's first, which has none."""
    kernel_cache = str(Settings.from_environment().kernel_cache)
    logprobs: list[float] = []
    with Engine(model, kernel_cache=kernel_cache, **settings) as engine:
        handles = [engine.submit(text, max_tokens=1, prompt_logprobs=0) for text in texts]
        for handle in handles:
            tokens = handle.result().prompt_logprobs or ()
            logprobs.extend(token.logprob for token in tokens if token)
    return logprobs


def _perplexity(logprobs: list[float]) -> float:
    return math.exp(-fmean(logprobs))


if __name__ == "__main__":
    typer.run(main)
