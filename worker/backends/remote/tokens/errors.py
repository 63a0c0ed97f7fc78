"""The error that sends a worker from token ids to messages."""


class TokensUnavailableError(Exception):
    """The worker cannot exchange token ids with this server. The message is a clause that can follow "because"."""
