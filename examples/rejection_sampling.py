"""Sample several answers to each addition problem, and keep the right ones as training data.

The conversations are written to right_answers.jsonl.

Usage: python examples/rejection_sampling.py [MODEL]
"""

import json
import re
import sys
from itertools import product
from pathlib import Path

from producer import Client

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = Path("right_answers.jsonl")
CHOICES_PER_PROBLEM = 4
PROBLEMS = [{"question": f"What is {a} + {b}?", "answer": a + b} for a, b in product([1, 2, 3], repeat=2)]


def is_right(text: str, answer: int) -> bool:
    """Return whether the last number in the text is the answer."""
    numbers = re.findall(r"\d+", text)
    return bool(numbers) and numbers[-1] == str(answer)


model = sys.argv[1] if len(sys.argv) > 1 else DEFAULT_MODEL
kept = 0

with Client.local(model) as client, OUTPUT.open("w") as output:
    run = client.enqueue(
        PROBLEMS, template="{{ question }}", n=CHOICES_PER_PROBLEM, temperature=0.8, max_tokens=32, seed=0
    )
    for result in run.results():
        problem = result.input
        # A set keeps only one copy of identical answers.
        right_texts = {choice.text for choice in result.choices if is_right(choice.text, problem["answer"])}
        for text in sorted(right_texts):
            messages = [{"role": "user", "content": problem["question"]}, {"role": "assistant", "content": text}]
            print(json.dumps({"messages": messages}), file=output)
        kept += len(right_texts)

sampled = CHOICES_PER_PROBLEM * len(PROBLEMS)
print(f"Kept {kept} of {sampled} answers in {OUTPUT}. The others were wrong, or were duplicates.")
