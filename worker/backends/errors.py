"""Turns the errors of a backend that is starting into the fleet's, which give a command its exit status."""

from collections.abc import Iterator
from contextlib import contextmanager

from engine.errors import EngineError, ModelError
from fleet.errors import InputError, UnavailableError
from worker.backends.remote.client.errors import ServerRefusedError


@contextmanager
def translate_engine_errors() -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise InputError(str(error), code="cannot_load_model") from error
    except ServerRefusedError as error:
        raise UnavailableError(str(error), code="engine_refused") from error
    except EngineError as error:
        raise UnavailableError(str(error), code="engine_failed") from error
