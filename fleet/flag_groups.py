"""Flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Command = Callable[..., None]


def with_flags(read: Callable[..., object]) -> Callable[[Command], Command]:
    """Give a command the parameters of `read` in place of its first, which then gets what `read` returns."""
    shared = inspect.signature(read).parameters

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            command(read(**{name: arguments.pop(name) for name in shared}), **arguments)

        own = list(inspect.signature(command).parameters.values())[1:]
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *shared.values())]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
        return wrapper

    return decorate
