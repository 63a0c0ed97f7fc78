"""Float32 kernels for the CPU, compiled by numba so that installing needs no compiler."""

import numba
import torch  # noqa: F401  Loaded first, so that numba's OpenMP calls reach torch's pool of threads.

# Two pools that spin while they wait would take the cores from each other.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
