import gc
import os
import sys
from importlib.util import find_spec

import pytest

# Tests run side by side, and threads that spin would starve each other. OpenMP reads this when torch is imported.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"


def pytest_configure():
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
        if find_spec("triton"):
            from benchmarks.gpu.triton_internals import speed_up_interpreter

            speed_up_interpreter()


# A GPU machine may have only the engine's packages. There, only the tests that need a GPU are collected.
HAS_FLEET = find_spec("celery") is not None
pytest_plugins = ["tests.fleets", "tests.engine_servers"] if HAS_FLEET else []


def pytest_ignore_collect(collection_path):
    if not HAS_FLEET and collection_path.match("test_*.py") and collection_path.name != "test_gpu.py":
        return True
    return None


SERVER_FIXTURES = {"site", "live", "_servers", "postgres_pair", "redis_pair", "lone_redis"}
# These load models, compile kernels or start other programs, and each takes ten seconds or more.
SLOW_PATHS = (
    "tests/benchmarks/",
    "tests/engine/executor/",
    "tests/engine/kernels/",
    "tests/engine/model/",
    "tests/engine/test_api.py",
    "tests/engine/test_hub.py",
    "tests/engine/test_real_models.py",
    "tests/engine/test_reload.py",
    "tests/engine/text/test_multi_turn.py",
    "tests/fleet/test_operations.py",
    "tests/test_compose.py",
    "tests/test_packaging.py",
    "tests/worker/test_faults.py",
)
# The longest files begin first, so that no process is still in one of them when the others have run out of work.
FIRST_FILES = (
    "tests/benchmarks/test_gpu_check.py",
    "tests/engine/kernels/test_tiles.py",
    "tests/engine/test_api.py",  # It is short, but it compiles the CPU kernels before tests begin to wait for workers.
    "tests/engine/kernels/test_cpu.py",
    "tests/engine/model/loading/test_quantized.py",
    "tests/worker/test_faults.py",
    "tests/fleet/test_operations.py",
    "tests/producer/commands/test_commands.py",
    "tests/producer/test_client.py",
    "tests/test_docs.py",
)


def pytest_collection_modifyitems(items):
    """Mark what `make quick` leaves out, and put the files that have such tests before those that have none."""
    for item in items:
        if item.nodeid.startswith(SLOW_PATHS) or SERVER_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)

    slow_files = [_file_of(item) for item in items if item.get_closest_marker("slow")]
    ranks = {file: rank for rank, file in enumerate(dict.fromkeys([*FIRST_FILES, *slow_files]))}
    items.sort(key=lambda item: ranks.get(_file_of(item), len(ranks)))


def _file_of(item):
    return item.nodeid.partition("::")[0]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.models import save_tiny

    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def modules_cache(tmp_path, monkeypatch):
    """A new folder for checkpoints' own code. transformers imports all such code as one package, so that is reset."""
    from transformers import dynamic_module_utils

    folder = tmp_path / "modules"
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(folder))
    monkeypatch.syspath_prepend(folder)
    for name in [name for name in sys.modules if name.partition(".")[0] == "transformers_modules"]:
        del sys.modules[name]


@pytest.fixture(scope="module", autouse=True)
def _quick_garbage_collections():
    """Loading a model collects garbage several times. Frozen objects, such as all the imports, are passed over."""
    gc.collect()
    gc.freeze()
