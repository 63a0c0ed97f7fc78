"""Workloads: chat rows that each generate exactly `max_tokens` tokens."""

import json
import random
from pathlib import Path
from typing import Any

Row = dict[str, Any]

_NAMES = ("Amara", "Bo", "Chen", "Dagny", "Emil", "Farah", "Goran", "Hana")
_THINGS = ("apples", "tickets", "bricks", "stamps", "candles", "lemons")
_CHANGES = ("buys {} more", "gives {} to a neighbour", "finds {} in the shed", "sells {} at the market")


def read_workload(path: Path) -> list[Row]:
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    if not all(row.get("ignore_eos") and {"messages", "max_tokens", "temperature"} <= row.keys() for row in rows):
        raise SystemExit(f"Each row of {path} needs messages, max_tokens, temperature and ignore_eos: true.")
    return rows


def made_up_workload(jobs: int) -> list[Row]:
    """Different word problems, answered greedily, with long-tailed lengths."""
    rng = random.Random(0)
    rows = []
    for _ in range(jobs):
        name, thing = rng.choice(_NAMES), rng.choice(_THINGS)
        days = [f"On day {day}, {name} {rng.choice(_CHANGES).format(rng.randint(2, 19))}." for day in range(1, 7)]
        story = " ".join([f"{name} has {rng.randint(120, 999)} {thing}.", *days[: rng.randint(1, 6)]])
        messages = [{"role": "user", "content": f"{story} How many {thing} are left?"}]
        length = min(256, 8 + int(rng.lognormvariate(4, 0.7)))
        rows.append({"messages": messages, "max_tokens": length, "temperature": 0, "ignore_eos": True})
    return rows


def output_tokens(rows: list[Row]) -> int:
    return sum(row["max_tokens"] * row.get("n", 1) for row in rows)
