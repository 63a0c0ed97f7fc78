import pytest

from tests.worker.scripted import ScriptedWorker


@pytest.fixture
def worker(fleet, idle):
    return ScriptedWorker(fleet, idle.redis())
