"""What quantising costs: the perplexity of some prose, with and without."""

import math
from statistics import fmean
from typing import Any

import typer

from benchmarks.workloads import prose
from engine import Engine
from fleet.settings import Settings


def perplexity(model: str, texts: list[str], **settings: Any) -> tuple[float, int]:
    """And the tokens that were scored."""
    with Engine(model, kernel_cache=str(Settings.from_environment().kernel_cache), **settings) as engine:
        handles = [engine.submit(text, max_tokens=1, prompt_logprobs=0) for text in texts]
        scores = [each.logprob for handle in handles for each in handle.result().prompt_logprobs or () if each]
    return math.exp(-fmean(scores)), len(scores)


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", quantize: str = "int8", paragraphs: int = 80) -> None:
    texts = prose()[:paragraphs]
    (exact, tokens), (rounded, _) = perplexity(model, texts), perplexity(model, texts, quantize=quantize)
    print(f"Over {tokens:,} tokens: {exact:.2f}, and with {quantize} {rounded:.2f} ({rounded / exact - 1:+.1%})")


if __name__ == "__main__":
    typer.run(main)
