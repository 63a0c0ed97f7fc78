"""Answer some questions in one run, and have a judge score each answer in a second run.

A JSON schema forces the judge's verdict to be valid JSON. The answers are left in answers.jsonl.

Usage: python examples/judge.py [MODEL]
"""

import json
import sys

from producer import Client

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [{"question": "Why is the sky blue?"}, {"question": "What do bees make?"}]
VERDICT_SCHEMA = {
    "type": "object",
    "properties": {"score": {"type": "integer", "minimum": 1, "maximum": 5}, "on_topic": {"type": "boolean"}},
    "required": ["score", "on_topic"],
    "additionalProperties": False,
}
# The judge does not see the schema, so the prompt describes it too.
JUDGE_TEMPLATE = """Question: {{ question }}
Answer: {{ text }}

Reply in JSON with the answer's "score" from 1 to 5, and whether it is "on_topic"."""

model = sys.argv[1] if len(sys.argv) > 1 else DEFAULT_MODEL

with Client.local(model) as client:
    answers = client.enqueue(QUESTIONS, template="{{ question }}", n=2, max_tokens=32)
    answers.wait()
    # Each exported row has one answer in `text`, and keeps the input's column `question`.
    answers.export("answers.jsonl", per_choice=True)

    verdicts = client.enqueue("answers.jsonl", template=JUDGE_TEMPLATE, guided_json=VERDICT_SCHEMA, temperature=0)
    for result in verdicts.results():
        answer = result.input["text"]
        verdict = result.parsed
        print(json.dumps({"answer": answer, **verdict}))
