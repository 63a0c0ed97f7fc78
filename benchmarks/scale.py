"""Measures the fleet's own cost for a run of a given size: the speed and memory of enqueue, work, status and export.

It drives the real commands against a local Postgres and Redis. The one worker has no model, and answers at once.

    python -m benchmarks.scale --rows 100000
"""

import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import psutil
import typer

from benchmarks.sandbox import Sandbox, sandbox, until

_RUN = "scale"
_MB = 1e6
_QUESTION = "Write a short question about the number {}, and then answer it in one or two plain sentences."
_OTHER_CONNECTIONS = "SELECT count(*) - 1 FROM pg_stat_activity WHERE backend_type = 'client backend'"
_SAMPLES_BEFORE_STATUS = 5


class CommandCost(NamedTuple):
    seconds: float
    """The command's time, including its start-up."""
    peak_mb: float
    """The peak memory of all its processes together."""


def main(
    rows: int = 100_000, work_s: Annotated[float, typer.Option(help="Stop the worker after this long.")] = float("inf")
) -> None:
    with sandbox() as box:
        box.env["PYTHONPATH"] = str(Path(__file__).parent.parent)  # The null worker is not installed.
        box.run("fleet", "up")
        file = box.write(_make_rows(rows))

        enqueue = _measure_producer(box, "enqueue", file, "-m", "null", "--name", _RUN)
        print(f"enqueue: {rows / enqueue.seconds:,.0f} rows/s in {enqueue.peak_mb:.0f} MB", flush=True)

        busy_status_s = _measure_worker(box, rows, work_s)
        idle_status_s = _measure_producer(box, "status", _RUN).seconds
        status_line = f"status: {idle_status_s:.2f} s"
        if busy_status_s:
            status_line += f", or {busy_status_s:.2f} s beside the worker"
        print(status_line)

        export = _measure_producer(box, "export", _RUN, "-o", "out.jsonl")
        print(f"export: {rows / export.seconds:,.0f} rows/s in {export.peak_mb:.0f} MB")


def _make_rows(count: int) -> Iterator[dict[str, Any]]:
    for number in range(count):
        messages = [{"role": "user", "content": _QUESTION.format(number)}]
        yield {"custom_id": f"row-{number}", "messages": messages, "max_tokens": 16 + number % 200}


def _measure_producer(box: Sandbox, *arguments: object) -> CommandCost:
    """Run a producer command to its end, and sample its memory meanwhile."""
    started = time.perf_counter()
    child = box.start_logged("producer", *arguments)
    peak_bytes = 0
    while child.returncode is None:
        with suppress(psutil.Error):
            used_bytes = sum(process.memory_full_info().pss for process in _with_children(child.pid))
            peak_bytes = max(peak_bytes, used_bytes)
        with suppress(subprocess.TimeoutExpired):
            child.wait(0.25)
    if child.returncode:
        raise SystemExit((box.folder / "children.log").read_text())
    return CommandCost(seconds=time.perf_counter() - started, peak_mb=peak_bytes / _MB)


def _measure_worker(box: Sandbox, rows: int, limit_s: float) -> float | None:
    """Let the null worker serve the run for up to `limit_s`, and print its costs.

    Return the seconds that `producer status` took meanwhile, or None if the worker ended too soon to try it.
    """
    worker = box.start_logged("benchmarks.null_worker")
    pids = {"worker": worker.pid, "Postgres": box.servers.postgres.daemon.pid, "Redis": box.servers.redis.daemon.pid}
    # The clock starts at the first result, so that the worker's start-up does not count.
    finished_at_start = until(box.finished_jobs)
    started = time.perf_counter()
    cpu_s_at_start = {name: _cpu_seconds(pid) for name, pid in pids.items()}

    memory_mb = []
    status_s = None
    finished = box.finished_jobs()
    while finished < rows and time.perf_counter() - started < limit_s:
        memory_mb.append(psutil.Process(worker.pid).memory_info().rss / _MB)
        if len(memory_mb) == _SAMPLES_BEFORE_STATUS:
            status_s = _measure_producer(box, "status", _RUN).seconds
        time.sleep(0.5)
        finished = box.finished_jobs()
    seconds = time.perf_counter() - started
    jobs = finished - finished_at_start

    cpu_costs = []
    for name, pid in pids.items():
        cpu_s = _cpu_seconds(pid) - cpu_s_at_start[name]
        cpu_costs.append(f"{name} {cpu_s / jobs * 1e6:.0f}")
    [(connections,)] = box.sql(_OTHER_CONNECTIONS)
    redis_peak_mb = box.redis().info()["used_memory_peak"] / _MB
    print(f"worker: {jobs / seconds:,.0f} jobs/s over {finished:,} jobs; CPU us a job: {', '.join(cpu_costs)}")
    print(f"  memory {memory_mb[len(memory_mb) // 5]:.0f} MB after a fifth, {memory_mb[-1]:.0f} MB at the end")
    print(f"  {connections} connections to Postgres; Redis's peak {redis_peak_mb:.1f} MB")

    worker.terminate()
    worker.wait()
    return status_s


def _cpu_seconds(pid: int | None) -> float:
    """Return the CPU time of a process and its children, including children that have ended."""
    total = 0.0
    for process in _with_children(pid):
        with suppress(psutil.NoSuchProcess):  # A child of Postgres ends with its connection.
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def _with_children(pid: int | None) -> list[psutil.Process]:
    process = psutil.Process(pid)
    return [process, *process.children()]


if __name__ == "__main__":
    typer.run(main)
