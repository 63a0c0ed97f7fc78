"""Starting the processes that hold a model."""

import os
import subprocess
import sys
from typing import Any

_PROCESS_DEFAULTS = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    # Huge pages for the weights, and activations that are reused instead of mapped anew at every layer.
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}


def start_module(name: str, *arguments: object, **options: Any) -> subprocess.Popen[bytes]:
    """The child finds its modules where this process does, and not in the working folder (-P)."""
    environment = {**_PROCESS_DEFAULTS, **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen([sys.executable, "-P", "-m", name, *map(str, arguments)], env=environment, **options)
