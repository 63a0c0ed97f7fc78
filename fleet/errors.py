"""The errors that a user can expect. Each has a message that names the cause and what to do, and a stable code."""


class TokenmillError(Exception):
    """The base of every expected error. A command prints its message, with no traceback."""

    exit_status: int
    """The status with which a command exits after this error."""
    code = "error"
    """The kind of error, for programs to test. It stays the same when the message is reworded."""

    def __init__(self, *args: object, code: str | None = None) -> None:
        super().__init__(*args)
        if code:
            self.code = code


class InputError(TokenmillError):
    """A file, a flag or an argument is wrong."""

    exit_status = 2
    code = "invalid_input"


class UnavailableError(TokenmillError):
    """A server or a worker cannot be reached or started."""

    exit_status = 3
    code = "unavailable"
