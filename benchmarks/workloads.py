"""Workloads, in which every choice generates exactly `max_tokens` tokens: read from a file, or made up."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from pydoc_data import topics
from typing import Any

Row = dict[str, Any]

_NAMES = ("Amara", "Bo", "Chen", "Dagny", "Emil", "Farah", "Goran", "Hana")
_THINGS = ("apples", "tickets", "bricks", "stamps", "candles", "lemons")
_CHANGES = ("buys {} more", "gives {} to a neighbour", "finds {} in the shed", "sells {} at the market")


@dataclass(frozen=True, slots=True)
class Job:
    prompt: tuple[int, ...]
    max_tokens: int
    n: int = 1
    temperature: float = 0.0
    top_p: float = 1.0

    @property
    def options(self) -> dict[str, Any]:
        sampling = {"temperature": self.temperature, "top_p": self.top_p, "top_k": 0}
        return {"max_tokens": self.max_tokens, "n": self.n, "ignore_eos": True, **sampling}


@dataclass(frozen=True, slots=True)
class Case:
    name: str
    config: dict[str, Any]
    jobs: list[Job]
    target: str = ""

    @property
    def output_tokens(self) -> int:
        return sum(job.n * job.max_tokens for job in self.jobs)


def read_workload(path: Path) -> list[Row]:
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    if not all(row.get("ignore_eos") and {"messages", "max_tokens", "temperature"} <= row.keys() for row in rows):
        raise SystemExit(f"Each row of {path} needs messages, max_tokens, temperature and ignore_eos: true.")
    return rows


def made_up_workloads(jobs: int) -> dict[str, list[Row]]:
    """Word problems with long-tailed lengths: on their own, after one of two sets of examples, and sampled 8 times."""
    rng = random.Random(0)

    def question() -> Row:
        name, thing = rng.choice(_NAMES), rng.choice(_THINGS)
        days = [f"On day {day}, {name} {rng.choice(_CHANGES).format(rng.randint(2, 19))}." for day in range(1, 7)]
        story = " ".join([f"{name} has {rng.randint(120, 999)} {thing}.", *days[: rng.randint(1, 6)]])
        return {"role": "user", "content": f"{story} How many {thing} are left?"}

    def row(before: list[Row], **sampling: float) -> Row:
        length = min(256, 8 + int(rng.lognormvariate(4, 0.7)))
        return {
            "messages": [*before, question()],
            "max_tokens": length,
            "temperature": 0,
            "ignore_eos": True,
        } | sampling

    def examples() -> list[Row]:
        answers = ({"role": "assistant", "content": f"There are {rng.randint(9, 999)} left."} for _ in range(8))
        return [message for answer in answers for message in (question(), answer)]

    shots = examples(), examples()
    return {
        "distinct": [row([]) for _ in range(jobs)],
        "fewshot": [row(shots[index % 2]) for index in range(jobs * 2 // 3)],
        "samples": [row([], n=8, temperature=0.8, top_p=0.95) for _ in range(max(1, jobs // 8))],
    }


def prose() -> list[str]:
    """Paragraphs of English that every machine has: those of Python's language reference that hold no code."""
    paragraphs = (part for text in topics.topics.values() for part in text.split("\n\n"))
    return list(dict.fromkeys(" ".join(p.split()) for p in paragraphs if len(p) > 300 and "\n " not in p))


def tokenised(model: str, workloads: dict[str, list[Row]]) -> list[Case]:
    from transformers import AutoConfig, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(model)
    config = AutoConfig.from_pretrained(model).to_dict()
    config["head_dim"] = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]

    def job(row: Row) -> Job:
        ids = tokenizer.apply_chat_template(row["messages"], add_generation_prompt=True)["input_ids"]
        return Job(tuple(ids), row["max_tokens"], row.get("n", 1), row["temperature"], row.get("top_p", 1.0))

    return [Case(name, config, [job(row) for row in rows]) for name, rows in workloads.items()]
