"""What the three commands share: how they speak, fail and get interrupted."""

import gc
import logging
import re
import signal
import sys
from typing import Annotated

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


def plural(count: int, noun: str) -> str:
    """A count with its noun: "1 job", or "2,000 jobs"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def examples(*commands: str) -> str:
    """The `epilog` of a command, which --help shows last."""
    heading = "Example:" if len(commands) == 1 else "Examples:"
    return "\n\n".join([heading, *commands])


def new_app(description: str, epilog: str | None = None) -> typer.Typer:
    """A command with subcommands, and with --version."""
    app = typer.Typer(
        help=description, epilog=epilog, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )

    @app.callback()
    def options(
        version: Annotated[
            bool, typer.Option("--version", help="Print the version and exit.", callback=_print_version, is_eager=True)
        ] = False,
    ) -> None:
        pass

    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"tokenmill {version('tokenmill')}")
        raise typer.Exit


class _LogToTerminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        say(prefix + record.getMessage())


def run_app(app: typer.Typer, name: str, show_logs: bool = True) -> None:
    """Run a command, and turn an expected error into its message and its exit status.

    The libraries print nothing themselves. With `show_logs`, what they log goes to stderr.
    """
    if show_logs:
        for package in ("fleet", "producer"):
            logger = logging.getLogger(package)
            logger.addHandler(_LogToTerminal())
            logger.setLevel(logging.INFO)
            logger.propagate = False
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
