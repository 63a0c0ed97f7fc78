"""`JobContext`, what all the jobs on one server share."""

from dataclasses import dataclass

from engine.text.tokenizer import Tokenizer
from worker.backends.remote.client.server_client import ServerClient
from worker.backends.remote.tokens.dialects.base import TokenDialect
from worker.backends.remote.tokens.reports import Reports


@dataclass(slots=True)
class JobContext:
    client: ServerClient
    dialect: TokenDialect
    tokenizer: Tokenizer
    reports: Reports
    open_calls: int = 0
    """How many calls have begun and not ended, whether they are in flight or wait."""
