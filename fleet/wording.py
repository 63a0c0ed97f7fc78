"""Wording that the messages of every package share. It imports nothing, so a library can use it."""

from collections.abc import Sequence


def plural(count: int, noun: str) -> str:
    """A count with its noun: "1 job", or "2,000 jobs"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def join_with_and(items: Sequence[str]) -> str:
    """A list as a sentence has it: "a", "a and b", or "a, b and c"."""
    if len(items) <= 1:
        return "".join(items)
    return f"{', '.join(items[:-1])} and {items[-1]}"
