"""The errors that a user can expect. Each has a sentence that names the cause and the cure, and a stable code."""


class TokenmillError(Exception):
    """`code` names the kind of error for programs. It stays the same when the message is reworded."""

    exit_status: int
    code = "error"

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
