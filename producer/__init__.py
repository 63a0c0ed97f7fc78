"""The producer: a library that queues rows as jobs and reads their results, and the `producer` command on top of it.

Nothing in this package imports torch.
"""

from engine.results import Delta
from fleet.errors import InputError, TokenmillError, UnavailableError
from fleet.settings import Settings
from producer.client import Client
from producer.progress import ProgressUpdate
from producer.result import Result
from producer.run import Run
from producer.session import Session

__all__ = [
    "Client",
    "Delta",
    "InputError",
    "ProgressUpdate",
    "Result",
    "Run",
    "Session",
    "Settings",
    "TokenmillError",
    "UnavailableError",
]
