"""The errors that the engine raises."""

from dataclasses import dataclass


class EngineError(Exception):
    """The engine cannot generate: it did not start, or its step loop has ended."""


class ModelError(EngineError):
    """The model cannot be found, or cannot run with these settings."""


class SlowerPathError(ModelError):
    """With `strict`, the model would have fallen back to a slower path. The arguments are its name and the cause."""

    def __str__(self) -> str:
        model, cause = self.args
        return f"{model} would run on a slower path, which --strict forbids: {cause}."


@dataclass(init=False, unsafe_hash=True)
class RequestError(ValueError):
    """One job cannot be served. It is raised at submission, or is the `error` of the job's result.

    The message has no capital and no full stop, because callers put it after words such as "line 3: ".
    """

    code: str
    message: str

    def __init__(self, message: str, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.code = code
        self.message = message
