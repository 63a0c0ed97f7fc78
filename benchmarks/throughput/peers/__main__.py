"""Times one peer on workloads, for as long as the benchmark sends them.

    python -m benchmarks.throughput.peers PEER SETTINGS_JSON

Each line on stdin names a JSON file of jobs, which is replaced with a `.done` file that holds the timing. Each
workload starts with a cold prefix cache and one small job that is not timed.
"""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.throughput.peers.base import WARM_UP_PROMPT, WARM_UP_TOKENS, Peer, PeerSettings
from benchmarks.throughput.peers.llama_cpp import LlamaCpp
from benchmarks.throughput.peers.openvino import OpenVino
from benchmarks.throughput.peers.transformers import Transformers
from benchmarks.throughput.peers.vllm import Vllm
from benchmarks.workloads import Job

_PEERS: dict[str, Callable[[PeerSettings], Peer]] = {
    "openvino": OpenVino,
    "vllm": Vllm,
    "llama.cpp": LlamaCpp,
    "transformers": Transformers,
}


def _time_jobs(peer: Peer, jobs: list[Job]) -> dict[str, Any]:
    warm_up_job = replace(jobs[0], prompt=WARM_UP_PROMPT, max_tokens=WARM_UP_TOKENS)
    peer.cold_start([warm_up_job, *jobs])
    try:
        peer.generate([warm_up_job])
        started = time.perf_counter()
        tokens = peer.generate(jobs)
        seconds = time.perf_counter() - started
    finally:
        peer.release()
    return {"tokens": tokens, "seconds": seconds, "version": peer.version, "precision": peer.precision}


def main() -> None:
    name, settings_json = sys.argv[1:]
    peer = _PEERS[name](PeerSettings(**json.loads(settings_json)))
    for line in sys.stdin:
        path = Path(line.rstrip("\n"))
        jobs = [Job(**fields | {"prompt": tuple(fields["prompt"])}) for fields in json.loads(path.read_bytes())]
        result = _time_jobs(peer, jobs)
        # The rename comes last, so that the benchmark never reads half a result.
        path.write_text(json.dumps(result))
        path.rename(path.with_suffix(".done"))


if __name__ == "__main__":
    main()
