"""Expected errors. Each is a sentence that names the cause and the cure, and has its exit status."""


class TokenmillError(Exception):
    exit_status: int


class InputError(TokenmillError):
    """Bad input or usage."""

    exit_status = 2


class UnavailableError(TokenmillError):
    """A server or a worker cannot be reached or started."""

    exit_status = 3
