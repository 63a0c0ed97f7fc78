"""Flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def with_flags(*readers: Callable[..., object]) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Give a function the parameters of each reader in place of one of its first, which gets what that returns."""
    groups = [inspect.signature(read).parameters for read in readers]

    def decorate(command: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> T:
            values = [read(**{n: arguments.pop(n) for n in group}) for read, group in zip(readers, groups, strict=True)]
            return command(*values, **arguments)

        own = list(inspect.signature(command).parameters.values())[len(readers) :]
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *(p for g in groups for p in g.values()))]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
        return wrapper

    return decorate
