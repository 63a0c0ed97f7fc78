import os
from importlib.util import find_spec

import pytest

# Tests run side by side, and threads that spin would starve each other. OpenMP reads this when torch is imported.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"


def pytest_configure():
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton


# The engine's tests also run on a GPU machine that lacks the fleet's packages.
pytest_plugins = ["tests.fleets"] if find_spec("celery") else []


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.models import save_tiny

    return save_tiny(tmp_path_factory.mktemp("tiny"))
