"""Runs a typer application as a command: its output, its --help and --version, and its errors."""

import codecs
import gc
import io
import json
import logging
import re
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from fleet.command_line.interrupts import interrupt_on_signals
from fleet.command_line.repeated_flags import warn_of_repeated_flags
from fleet.errors import InputError, TokenmillError

# These are the control characters other than tab and newline, and the marks that reverse the direction of text.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def visible(text: str) -> str:
    """Escape control characters, so that a terminal shows them instead of obeying them."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(message: str) -> None:
    """Print progress or a warning. These go to stderr, so that stdout holds only results."""
    print(visible(message), file=sys.stderr, flush=True)


def format_table(rows: list[tuple[object, ...]]) -> str:
    """Align the columns. A cell is never shortened, so that a name can be copied from it."""
    cells = [[visible(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return "\n".join(lines)


def print_table(rows: list[tuple[object, ...]]) -> None:
    if rows:
        print(format_table(rows))


def examples(*commands: str) -> str:
    """Return the `epilog` of a command, which --help shows last."""
    heading = "Example:" if len(commands) == 1 else "Examples:"
    return "\n\n".join([heading, *commands])


def new_app(description: str, epilog: str | None = None) -> typer.Typer:
    """Return an application for subcommands, which has --version."""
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
    _escape_what_the_locale_lacks()
    if show_logs:
        for package in ("fleet", "producer"):
            logger = logging.getLogger(package)
            logger.addHandler(_LogToTerminal())
            logger.setLevel(logging.INFO)
            logger.propagate = False
    interrupt_on_signals()
    gc.freeze()  # Otherwise, collecting the imported modules at exit takes a quarter of a second.
    gc.set_threshold(20_000)  # Rows come by the million and form no cycles, so frequent collections only cost time.
    try:
        _invoke(app, name)
    except TokenmillError as error:
        say(f"Error: {error}")
        sys.exit(error.exit_status)


def _invoke(app: typer.Typer, name: str) -> None:
    try:
        as_command(app)(prog_name=name)
    except UnicodeEncodeError as error:  # It is a name or a path that the locale could not decode, or cannot encode.
        message = f"{error.object!a:.200} is not text in this locale. Use a UTF-8 locale, such as LC_ALL=C.UTF-8."
        raise InputError(message, code="invalid_argument") from None


def _escape_what_the_locale_lacks() -> None:
    codecs.register_error("tokenmill.escape", _escape_character)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="tokenmill.escape")  # Python never lets stderr fail in this way.


def _escape_character(error: UnicodeError) -> tuple[str | bytes, int]:
    """Write a character as JSON escapes it, so that the output of --json stays valid and keeps its meaning."""
    assert isinstance(error, UnicodeEncodeError), "The handler is only used for output."
    character = error.object[error.start]
    if "\udc80" <= character <= "\udcff":  # It stands for a byte of a file's name, which goes out as it came in.
        return character.encode(errors="surrogateescape"), error.start + 1
    return json.dumps(character).strip('"'), error.start + 1


def as_command(app: typer.Typer) -> Callable[..., object]:
    command = typer.main.get_command(app)
    _hide_types_of_switches(command)
    for subcommand in getattr(command, "commands", {}).values():
        warn_of_repeated_flags(subcommand, say)
    return command


def _hide_types_of_switches(command: Any) -> None:
    """Without this, --help shows a switch as `--json <bool>`, as if it took a value."""
    for parameter in command.get_params(typer.Context(command)):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for subcommand in getattr(command, "commands", {}).values():
        _hide_types_of_switches(subcommand)
