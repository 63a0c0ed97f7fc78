"""The errors that the engine raises."""


class EngineError(Exception):
    """The engine cannot generate: it did not start, or its step loop has ended."""


class ModelError(EngineError):
    """The model cannot be found, or cannot run with these settings."""


class RequestError(ValueError):
    """One request cannot be served. Others are not affected."""

    def __init__(self, message: str, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.code = code
