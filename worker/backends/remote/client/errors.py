"""The ways in which a request to a server can fail. No message has the API key, or a proxy's password."""

from engine.errors import EngineError


class ServerError(EngineError):
    """A server has not given what was asked for. The message is one or more full sentences."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status of the answer, or None if there was none."""


class ServerRefusedError(ServerError):
    """The server refuses the key, the account or the model. Only the operator can mend that, so the worker stops."""


class ServerUnavailableError(ServerError):
    """The server cannot be reached, is overloaded or has failed. The same request may succeed later."""


class ServerRejectedError(ServerError):
    """The server does not take this request: it has no such route, finds the body wrong, or answers without JSON."""
