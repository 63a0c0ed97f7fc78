"""Sample several answers to each addition problem, and keep the right ones as training data.

The conversations are written to right_answers.jsonl.

Usage: python examples/rejection_sampling.py [MODEL]
"""

import sys
from itertools import product

from producer import Client

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = "right_answers.jsonl"
CHOICES_PER_PROBLEM = 4
PROBLEMS = [{"question": f"What is {a} + {b}?", "answer": a + b} for a, b in product([1, 2, 3], repeat=2)]

model = sys.argv[1] if len(sys.argv) > 1 else DEFAULT_MODEL

with Client.local(model) as client:
    run = client.enqueue(
        PROBLEMS, template="{{ question }}", n=CHOICES_PER_PROBLEM, temperature=0.8, max_tokens=32, seed=0
    )
    run.wait()
    exported = run.export(OUTPUT, "sft", where="text | last_number == answer")

sampled = CHOICES_PER_PROBLEM * len(PROBLEMS)
print(f"Kept {exported.rows} of {sampled} answers in {OUTPUT}. The others were wrong, or were cut off.")
