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
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


def allocator_defaults() -> dict[str, str]:
    """Expandable segments let torch return the gaps between tensors, which the KV cache then gets.

    torch reads only one of its variables for this, so the operator's choice under any name stands alone.
    """
    if any(name in os.environ for name in _ALLOCATOR_VARIABLES):
        return {}
    return {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


def start_module(name: str, *arguments: object, **options: Any) -> subprocess.Popen[bytes]:
    """The child finds its modules where this process does, and not in the working folder (-P)."""
    environment = {**_PROCESS_DEFAULTS, **allocator_defaults(), **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen([sys.executable, "-P", "-m", name, *map(str, arguments)], env=environment, **options)
