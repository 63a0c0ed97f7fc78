"""Speculation on and off, on a task that repeats much of its prompt. Answers end where the model ends them."""

import time
from statistics import median

import typer

from benchmarks.workloads import prose
from engine import Engine
from fleet.settings import Settings

_TASKS = {
    "rewriting": "Correct any spelling mistakes in this text, and change nothing else.\n\n{}",
    "story": "Write a short story about a child who has read this.\n\n{}",
}
_MOST_TOKENS = 96


def answer(engine: Engine, prompts: list[str]) -> tuple[float, list[tuple[int, ...]]]:
    started = time.perf_counter()
    handles = [engine.submit([{"role": "user", "content": p}], max_tokens=_MOST_TOKENS, temperature=0) for p in prompts]
    outputs = [handle.result().choices[0].token_ids or () for handle in handles]
    return time.perf_counter() - started, outputs


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", rounds: int = 3, largest: int = 16) -> None:
    cache, texts = str(Settings.from_environment().kernel_cache), iter(prose())
    with (
        Engine(model, kernel_cache=cache, speculate=False) as off,
        Engine(model, kernel_cache=cache, speculate=True) as on,
    ):
        print("| Task | Jobs at once | Speed-up | Guesses right | Same output |\n|---|---|---|---|---|")
        for name, task in _TASKS.items():
            for jobs in sorted({1, min(4, largest), largest}):
                before, ratios, same = on.load, [], 0
                for _ in range(rounds):
                    prompts = [task.format(next(texts)) for _ in range(jobs)]
                    (slow, expected), (fast, found) = answer(off, prompts), answer(on, prompts)
                    ratios.append(slow / fast)
                    same += sum(one == other for one, other in zip(expected, found, strict=True))
                right = f"{on.load.right_guesses - before.right_guesses} of {on.load.guesses - before.guesses}"
                print(f"| {name} | {jobs} | {median(ratios):.2f} | {right} | {same} of {jobs * rounds} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
