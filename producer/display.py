"""Runs, jobs and streams for people to read."""

from collections.abc import Iterable

from engine.prompts import Chat, Prompt
from fleet.outcomes import Record
from fleet.store.runs import Progress
from fleet.streams.frames import Event
from fleet.terminal import print_table, visible


def describe_counts(progress: Progress) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in progress.counts.items() if count)


def print_runs(runs: list[Progress]) -> None:
    rows = [
        (p.run.name, p.state, f"{p.finished:,}/{p.run.total:,}", f"{p.completion_tokens:,}", p.run.model) for p in runs
    ]
    print_table([("RUN", "STATE", "JOBS", "TOKENS OUT", "MODEL"), *rows])


def print_run(progress: Progress) -> None:
    tokens = f"{progress.prompt_tokens:,} in ({progress.cached_tokens:,} cached), {progress.completion_tokens:,} out"
    print_table(
        [
            ("Run", progress.run.name),
            ("State", progress.state),
            ("Model", progress.run.model),
            ("Jobs", f"{progress.run.total:,}: {describe_counts(progress)}"),
            ("Tokens", tokens),
        ]
    )


def print_job(record: Record, prompt: Prompt | None) -> None:
    outcome = record.outcome
    parts = []
    if isinstance(prompt, Chat):
        parts = [(message["role"], message["content"]) for message in prompt.messages]
    elif prompt is not None:
        parts = [("prompt", str(prompt))]
    if outcome.error:
        parts.append(("error", outcome.error.message))
    else:
        several = len(outcome.choices) > 1
        for choice in outcome.choices:
            number = f" {choice.index}" if several else ""
            parts += [(f"reasoning{number}", choice.reasoning)] if choice.reasoning else []
            parts.append((f"answer{number} ({choice.finish_reason})", choice.text))
    body = "".join(f"--- {label}\n{text}\n" for label, text in parts)
    print(visible(f"=== {record.custom_id} ({outcome.status})\n{body}"))


def print_stream(events: Iterable[Event], one_job: bool) -> None:
    """One job's first choice flows as it comes. All other text comes a line at a time, behind its job's id."""
    rests: dict[tuple[str, int], str] = {}
    lengths: dict[tuple[str, int], int] = {}

    def put(key: tuple[str, int], line: str) -> None:
        print(visible(f"[{key[0]}{f' #{key[1]}' if key[1] else ''}] {line}"), flush=True)

    for event in events:
        if event["type"] == "delta":
            key, text = (event["custom_id"], event["index"]), event["text"]
            if event["offset"] < lengths.get(key, 0):
                text = f"\n(again from character {event['offset']})\n{text}"
            lengths[key] = event["offset"] + len(event["text"])
            if one_job and not key[1]:
                print(visible(text), end="", flush=True)
                continue
            rests[key] = rests.get(key, "") + text
            if not one_job:
                *lines, rests[key] = rests[key].split("\n")
                for line in lines:
                    put(key, line)
        elif event["type"] == "done":
            if one_job:
                print()
            for key in [(event["custom_id"], choice["index"]) for choice in event["choices"]]:
                lengths.pop(key, None)
                if rest := rests.pop(key, ""):
                    put(key, rest)
            if event["status"] != "succeeded":
                put((event["custom_id"], 0), f"({event['status']})")
