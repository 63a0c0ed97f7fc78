"""Checks and benchmarks of everything that runs on a GPU. Start with `python -m benchmarks.gpu.check`.

None needs a network, weights or servers. They import only the engine and its libraries, so that they run on a machine
without the fleet's packages.
"""

import time

STARTED = time.monotonic()
"""When the command started. It is taken before the slow imports, so that they count towards a time limit."""
