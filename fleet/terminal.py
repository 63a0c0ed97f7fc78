"""What the three commands share: how they speak, fail and get interrupted."""

import gc
import re
import signal
import sys

import typer

from fleet.errors import TokenmillError

# Control characters but for tab and newline, and the marks that reverse the direction of text.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def visible(text: str) -> str:
    """Text that a terminal shows instead of obeying."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(message: str) -> None:
    """Progress and warnings go to stderr; only results go to stdout."""
    print(visible(message), file=sys.stderr, flush=True)


def format_table(rows: list[tuple[object, ...]]) -> str:
    """Aligned columns that are never cut, so that a name can be copied."""
    cells = [[visible(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def print_table(rows: list[tuple[object, ...]]) -> None:
    if rows:
        print(format_table(rows))


def new_app(description: str) -> typer.Typer:
    return typer.Typer(help=description, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def run_app(app: typer.Typer, name: str) -> None:
    # These end a command as Ctrl-C does, so that it stops what it started. nohup's choice is respected.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    gc.freeze()  # Sweeping the imported modules at exit would take a quarter of a second.
    gc.set_threshold(20_000)  # Rows come by the million, and make no cycles.
    try:
        app(prog_name=name)
    except TokenmillError as error:
        say(f"Error: {error}")
        sys.exit(error.exit_status)
