import pytest

from tests.worker.backends.remote.messages.jobs import Runner


@pytest.fixture
def connect(scripted_engine):
    """Makes a runner on the scripted engine, and closes its backend after the test."""
    runners = []

    def connect(**settings):
        runners.append(Runner(scripted_engine.url, scripted_engine.model, **settings))
        return runners[-1]

    yield connect
    for runner in runners:
        runner.backend.close()


@pytest.fixture
def runner(connect):
    return connect()
