"""Warns when a flag that takes one value is given several, of which the parser keeps only the last."""

from collections.abc import Callable
from copy import copy
from typing import Any


def warn_of_repeated_flags(command: Any, say: Callable[[str], None]) -> None:
    """Make a typer command look for such flags whenever it parses its arguments."""
    parse_args = command.parse_args

    def parse_and_warn(context: Any, arguments: list[str]) -> Any:
        for flag, values in _values_of_single_flags(command, context, arguments).items():
            if len(set(values)) > 1:
                say(f"Warning: {flag} takes one value, but it was given {len(values)} times. Only the last is used.")
        return parse_args(context, arguments)

    command.parse_args = parse_and_warn


def _values_of_single_flags(command: Any, context: Any, arguments: list[str]) -> dict[str, list[object]]:
    """Parse the arguments with a copy of the command in which every flag may be repeated."""
    lenient_command = copy(command)
    lenient_command.params = [copy(parameter) for parameter in command.params]
    flags = {}
    for parameter in lenient_command.params:
        if parameter.param_type_name == "option" and not parameter.multiple:
            parameter.multiple = True
            flags[parameter.name] = "/".join([*parameter.opts, *parameter.secondary_opts])
    values, _, _ = lenient_command.make_parser(context).parse_args(list(arguments))
    return {flag: values[name] for name, flag in flags.items() if name in values}
