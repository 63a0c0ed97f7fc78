import os
from importlib.util import find_spec

import pytest

# Tests run side by side, and threads that spin would starve each other. OpenMP reads this when torch is imported.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"


def pytest_configure():
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton


# A GPU machine may have only the engine's packages. There, only the tests that need a GPU are collected.
HAS_FLEET = find_spec("celery") is not None
pytest_plugins = ["tests.fleets"] if HAS_FLEET else []


def pytest_ignore_collect(collection_path):
    if not HAS_FLEET and collection_path.match("test_*.py") and collection_path.name != "test_gpu.py":
        return True
    return None


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.models import save_tiny

    return save_tiny(tmp_path_factory.mktemp("tiny"))
