"""llama.cpp's server, with continuous batching and prompt caching, as a peer."""

import json
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection
from os.path import commonprefix
from pathlib import Path
from typing import Any

from benchmarks.throughput.peers.base import PeerSettings, llama_cpp_build
from benchmarks.workloads import Job

_SLOTS = 32
_SLOTS_FOR_LONG_PROMPTS = 8
_LONG_PROMPT_RATIO = 4
_POLL_S = 0.05


class LlamaCpp:
    """Each cold start is a new server, on a Unix socket, with just enough context for the jobs."""

    def __init__(self, settings: PeerSettings) -> None:
        self._model = settings.find_converted_model()
        self._threads = settings.threads
        self._cleanup = ExitStack()
        self._socket_path = Path()
        self._slots = 0
        self.version = ""
        self.precision = ""

    def cold_start(self, jobs: list[Job]) -> None:
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory())
        self._socket_path = Path(folder, "server.sock")
        self._slots = _slot_count(jobs)
        slot_tokens = max(len(job.prompt) + job.max_tokens for job in jobs) + 1
        options = {
            "--model": self._model,
            "--host": self._socket_path,
            "--threads": self._threads,
            "--parallel": self._slots,
            "--threads-http": self._slots + 1,
            "--ctx-size": self._slots * slot_tokens,
            "--cache-ram": 0,  # Copying idle slots elsewhere costs time, and here they are never wanted again.
        }
        command = [str(llama_cpp_build(Path(sys.prefix)) / "bin/llama-server"), "--offline", "--no-ui"]
        for name, value in options.items():
            command += [name, str(value)]
        server = self._cleanup.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL))
        self._cleanup.callback(server.kill)

        properties = self._wait_for_properties(server)
        self.version = properties["build_info"]
        self.precision = f"{properties.get('model_ftype')} weights"

    def generate(self, jobs: list[Job]) -> int:
        queue = JobQueue(jobs)

        def keep_slots_busy() -> int:
            tokens = 0
            job = None
            while job := queue.take(after=job):
                tokens += self._complete(job)
            return tokens

        client_count = max(1, self._slots // min(job.n for job in jobs))
        with ThreadPoolExecutor(client_count) as pool:
            clients = [pool.submit(keep_slots_busy) for _ in range(client_count)]
            return sum(client.result() for client in clients)

    def release(self) -> None:
        self._cleanup.close()

    def _complete(self, job: Job) -> int:
        sampling: dict[str, Any] = {"samplers": ["top_k"], "top_k": 1}
        if job.temperature:
            sampling = {"samplers": ["temperature", "top_p"], "temperature": job.temperature, "top_p": job.top_p}
        body = {"prompt": job.prompt, "n_predict": job.max_tokens, "n_cmpl": job.n, "ignore_eos": True, **sampling}
        answer = self._request("POST", "/completion", json.dumps(body | {"response_fields": ["tokens_predicted"]}))
        choices = answer if isinstance(answer, list) else [answer]
        return sum(choice["tokens_predicted"] for choice in choices)

    def _wait_for_properties(self, server: subprocess.Popen[bytes]) -> Any:
        while server.poll() is None:
            with suppress(OSError):
                return self._request("GET", "/props")
            time.sleep(_POLL_S)
        raise SystemExit(f"llama-server ended with status {server.returncode}.")

    def _request(self, method: str, path: str, body: str | None = None) -> Any:
        with closing(HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(str(self._socket_path))
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != HTTPStatus.OK:
                raise ConnectionError(f"llama-server answered {path} with {response.status}: {response.read()!r}")
            return json.load(response)


def _slot_count(jobs: list[Job]) -> int:
    """Each slot computes a shared prefix for itself, so use fewer where prompts are most of the work."""
    prompt_tokens = sum(len(job.prompt) for job in jobs)
    output_tokens = sum(job.n * job.max_tokens for job in jobs)
    slots = _SLOTS_FOR_LONG_PROMPTS if prompt_tokens > _LONG_PROMPT_RATIO * output_tokens else _SLOTS
    return max(slots, *(job.n for job in jobs))


class JobQueue:
    """Orders jobs to suit llama.cpp, where a slot can reuse only the prefix of its own last job."""

    def __init__(self, jobs: list[Job]) -> None:
        self._jobs = list(jobs)
        self._lock = threading.Lock()

    def take(self, after: Job | None) -> Job | None:
        """Remove and return the job that shares the longest prefix with `after`, or None if there are no more."""
        last_prompt = after.prompt if after else ()

        def shared_tokens(job: Job) -> int:
            return len(commonprefix([job.prompt, last_prompt]))  # noqa: RUF071

        with self._lock:
            if not self._jobs:
                return None
            job = max(self._jobs, key=shared_tokens)
            self._jobs.remove(job)
            return job
