"""Generation on one device. Importing this package does not import torch; using `Engine` does."""

from typing import TYPE_CHECKING, Any

from engine.errors import EngineError, ModelError, RequestError
from engine.results import Choice, Delta, Result, Usage

if TYPE_CHECKING:
    from engine.api import Engine

__all__ = ["Choice", "Delta", "Engine", "EngineError", "ModelError", "RequestError", "Result", "Usage"]


def __getattr__(name: str) -> Any:
    if name == "Engine":
        from engine.api import Engine

        return Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
