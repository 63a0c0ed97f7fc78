"""Measures the speed-up from speculative decoding, and whether the output stays the same.

Two engines, one with speculation and one without, answer the same prompts greedily, at several batch sizes. One task
repeats much of its prompt, and the other does not. Answers end where the model ends them.

    python -m benchmarks.speculation
"""

import time
from statistics import median
from typing import NamedTuple

import typer

from benchmarks.workloads import DEFAULT_MODEL, english_paragraphs
from engine import Engine
from fleet.settings import Settings

_TASKS = {
    "rewriting": "Correct any spelling mistakes in this text, and change nothing else.\n\n{}",
    "story": "Write a short story about a child who has read this.\n\n{}",
}
_MAX_TOKENS = 96


class Answers(NamedTuple):
    seconds: float
    token_ids: list[tuple[int, ...]]


def main(model: str = DEFAULT_MODEL, rounds: int = 3, largest: int = 16) -> None:
    kernel_cache = str(Settings.from_environment().kernel_cache)
    paragraphs = iter(english_paragraphs())
    batch_sizes = sorted({1, min(4, largest), largest})
    with (
        Engine(model, kernel_cache=kernel_cache, speculate=False) as baseline,
        Engine(model, kernel_cache=kernel_cache, speculate=True) as speculative,
    ):
        print("| Task | Jobs at once | Speed-up | Draft tokens accepted | Same output |\n|---|---|---|---|---|")
        for task, template in _TASKS.items():
            for batch_size in batch_sizes:
                batches = []
                for _ in range(rounds):
                    batches.append([template.format(next(paragraphs)) for _ in range(batch_size)])
                print(f"| {task} | {batch_size} | {_compare(baseline, speculative, batches)} |", flush=True)


def _compare(baseline: Engine, speculative: Engine, batches: list[list[str]]) -> str:
    """Give each batch of prompts to both engines, and return the last three cells of the table's row."""
    stats_before = speculative.load
    speed_ups = []
    same_outputs = 0
    for prompts in batches:
        expected = _answer(baseline, prompts)
        found = _answer(speculative, prompts)
        speed_ups.append(expected.seconds / found.seconds)
        same_outputs += sum(one == other for one, other in zip(expected.token_ids, found.token_ids, strict=True))

    draft_tokens = speculative.load.guesses - stats_before.guesses
    accepted_tokens = speculative.load.right_guesses - stats_before.right_guesses
    outputs = sum(len(prompts) for prompts in batches)
    return f"{median(speed_ups):.2f} | {accepted_tokens} of {draft_tokens} | {same_outputs} of {outputs}"


def _answer(engine: Engine, prompts: list[str]) -> Answers:
    started = time.perf_counter()
    handles = []
    for prompt in prompts:
        messages = [{"role": "user", "content": prompt}]
        handles.append(engine.submit(messages, max_tokens=_MAX_TOKENS, temperature=0))
    token_ids = [handle.result().token_ids or () for handle in handles]
    return Answers(time.perf_counter() - started, token_ids)


if __name__ == "__main__":
    typer.run(main)
