"""Runs, jobs and counts for people to read."""

from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from engine.prompts import Chat, Continuation, Prompt, Turns
from fleet.command_line.terminal import print_table, say, visible
from fleet.protocol.json_text import to_json
from fleet.protocol.results import JobRecord
from fleet.store.reports import RunDetails, UsageRow
from fleet.store.runs import Progress

if TYPE_CHECKING:
    from fleet.protocol.jobs import Request
    from producer.counting import Count

_BAR_WIDTH = 40
_MISFITS_SHOWN, _ERRORS_SHOWN = 20, 5


def describe_counts(progress: Progress) -> str:
    return _counts(progress.counts)


def print_runs(runs: list[Progress]) -> None:
    rows = [
        (p.run.name, p.state, f"{p.finished:,}/{p.run.total:,}", f"{p.completion_tokens:,}", p.run.model) for p in runs
    ]
    print_table([("RUN", "STATE", "JOBS", "TOKENS OUT", "MODEL"), *rows])


def print_run(progress: Progress, details: RunDetails) -> None:
    tokens = f"{progress.prompt_tokens:,} in ({progress.cached_tokens:,} cached), {progress.completion_tokens:,} out"
    rows = [
        ("Run", progress.run.name),
        ("State", progress.state),
        ("Model", progress.run.model),
        ("Options", _options(details.options)),
        ("Last retry", _options(details.retry_options or {})),
        ("Seed", details.seed),
        ("Priority", details.priority),
        ("Deadline", details.deadline_at or ""),
        ("Jobs", f"{progress.run.total:,}: {describe_counts(progress)}"),
        ("Choices", _counts(details.finish_reasons)),
        ("Tokens", tokens),
        *(("Error", f"{e.count:,} {e.code}, such as: {e.example}") for e in details.errors[:_ERRORS_SHOWN]),
        *(("Warning", warning) for warning in details.warnings),
    ]
    print_table([row for row in rows if row[1] != ""])


def usage_report(rows: list[UsageRow], by: str) -> dict[str, Any]:
    def fields(spent: UsageRow) -> dict[str, Any]:
        sums = {name: value for name, value in asdict(spent).items() if name != "key"}
        return sums | {"total_tokens": spent.prompt_tokens + spent.completion_tokens}

    return fields(_total(rows)) | {"by": by, "rows": [{by: row.key} | fields(row) for row in rows]}


def print_usage(rows: list[UsageRow], by: str) -> None:
    def cells(row: UsageRow) -> tuple[object, ...]:
        counts = (row.jobs, row.prompt_tokens, row.cached_tokens, row.completion_tokens)
        return (
            row.key or "(no worker)",
            *(f"{count:,}" for count in counts),
            timedelta(seconds=round(row.worker_time_s)),
        )

    heads = (by.upper(), "RESULTS", "TOKENS IN", "CACHED", "TOKENS OUT", "WORKER TIME")
    print_table([heads, *map(cells, rows + [_total(rows)] * (len(rows) > 1))])


def print_count(count: "Count") -> None:
    print_table(
        [
            ("Model", f"{count.model}, with a context of {count.context_tokens:,} tokens"),
            ("Rows", f"{count.rows:,}, of which {count.misfit_rows:,} would not fit or run"),
            ("Tokens in", f"{count.prompt_tokens:,}"),
            ("Tokens out", f"{count.most_completion_tokens:,} at most"),
            ("A prompt", f"{count.shortest:,} to {count.longest:,} tokens, and the median {count.median:,}"),
        ]
    )
    if bins := count.histogram:
        scale = _BAR_WIDTH / max(bins.values())
        rows = [(f"{top // 2 + 1:,} to {top:,}", f"{n:,}", "#" * max(1, round(n * scale))) for top, n in bins.items()]
        print()
        print_table([("TOKENS", "ROWS", ""), *rows])
    if count.misfits:
        print()
        rows = [(misfit.place, misfit.custom_id, misfit.message) for misfit in count.misfits[:_MISFITS_SHOWN]]
        print_table([("ROW", "ID", "CAUSE"), *rows])
    if count.misfit_rows > _MISFITS_SHOWN:
        say(f"These are the first {_MISFITS_SHOWN}. --json lists up to 1,000.")


def print_preview(jobs: list[tuple[str, "Request"]]) -> None:
    for custom_id, request in jobs:
        options = _options(request.options.given())
        _print_parts(custom_id, _parts(request.prompt) + [("options", options)] * bool(options))
    say("Nothing was enqueued.")


def print_job(record: JobRecord) -> None:
    from fleet.protocol.jobs import Request  # Slow to import, and `producer status` must be quick.

    outcome = record.outcome
    prompt = Request.loads(record.request_json).prompt if record.request_json else None
    parts = _parts(Chat(outcome.messages[:-1]) if outcome.messages else prompt)
    for choice in outcome.choices:
        number = f" {choice.index}" if len(outcome.choices) > 1 else ""
        parts += [(f"reasoning{number}", choice.reasoning)] if choice.reasoning else []
        parts += [(f"answer{number} ({choice.finish_reason})", choice.text)] if choice.text or not outcome.error else []
    parts += [("error", outcome.error.message)] if outcome.error else []
    _print_parts(f"{record.custom_id} ({outcome.status})", parts)


def _parts(prompt: Prompt | None) -> list[tuple[str, str]]:
    if isinstance(prompt, Continuation):
        return _parts(prompt.addition)
    if isinstance(prompt, Turns):
        return _parts(Chat(prompt.opening)) + [("user", question) for question in prompt.questions]
    if isinstance(prompt, Chat):
        return [(message["role"], message["content"]) for message in prompt.messages]
    return [] if prompt is None else [("prompt", str(prompt))]


def _print_parts(title: str, parts: list[tuple[str, str]]) -> None:
    print(visible(f"=== {title}\n" + "".join(f"--- {label}\n{text}\n" for label, text in parts)))


def _counts(counts: dict[Any, int]) -> str:
    return ", ".join(f"{count:,} {label}" for label, count in counts.items() if count)


def _options(options: dict[str, Any]) -> str:
    return " ".join(f"{name}={to_json(value):.200}" for name, value in options.items())


def _total(rows: list[UsageRow]) -> UsageRow:
    sums = {name: sum(getattr(row, name) for row in rows) for name in UsageRow.__slots__ if name != "key"}
    return UsageRow("total", **sums)
