"""Fixtures that give a test a server with the API of OpenAI."""

import pytest

from benchmarks.servers.scripted_engine import ScriptedEngine


@pytest.fixture
def scripted_engine():
    """A server on loopback that has the model "scripted", and answers as the test tells it to."""
    with ScriptedEngine() as engine:
        yield engine
