"""Progress bars on stderr. They appear only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Update = Callable[[int, str], None]


@contextmanager
def bar(total: int | None, *, transient: bool = True) -> Iterator[Update]:
    """Gives a function that takes how much is done, and the words to show."""
    if not sys.stderr.isatty():
        yield lambda done, words: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = BarColumn(), TextColumn("{task.description}", markup=False)
    with Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, transient=transient, redirect_stdout=False
    ) as shown:
        task = shown.add_task("", total=total)
        yield lambda done, words: shown.update(task, completed=done, description=words, refresh=True)
