"""Files in, datasets out. Nothing here imports torch."""

from engine.results import Delta
from fleet.errors import InputError, TokenmillError, UnavailableError
from fleet.settings import Settings
from producer.client import Client
from producer.result import Result
from producer.run import Run
from producer.session import Session

__all__ = [
    "Client",
    "Delta",
    "InputError",
    "Result",
    "Run",
    "Session",
    "Settings",
    "TokenmillError",
    "UnavailableError",
]
