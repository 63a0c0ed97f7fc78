"""Where compiled kernels are kept. The folder can be copied into an image, so that a start compiles nothing."""

import os
from hashlib import blake2b
from pathlib import Path


def use_kernel_cache(folder: Path) -> None:
    """Call this before numba or Triton is imported. Their own variables, if set, win."""
    # numba notices a change only in a kernel's own file, not in what it calls.
    sources = sorted(Path(__file__).parent.glob("cpu/*.py"))
    digest = blake2b(b"".join(path.read_bytes() for path in sources), digest_size=6).hexdigest()
    os.environ.setdefault("NUMBA_CACHE_DIR", str(folder / f"numba-{digest}"))
    os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))
