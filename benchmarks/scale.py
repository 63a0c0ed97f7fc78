"""The fleet's own cost at a size: enqueue, one worker with a null engine, status and export."""

import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import psutil
import typer

from benchmarks.sandbox import Sandbox, sandbox, until

_RUN = "scale"
_MB = 1e6


def timed(box: Sandbox, *arguments: object) -> tuple[float, float]:
    """A producer command's seconds, start-up included, and the peak memory of all its processes in MB."""
    started, child, peak = time.perf_counter(), box.start_logged("producer", *arguments), 0
    process = psutil.Process(child.pid)
    while child.returncode is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_full_info().pss for each in (process, *process.children())))
        with suppress(subprocess.TimeoutExpired):
            child.wait(0.25)
    if child.returncode:
        raise SystemExit((box.folder / "children.log").read_text())
    return time.perf_counter() - started, peak / _MB


def cpu_s(pid: int | None) -> float:
    process = psutil.Process(pid)
    return sum(sum(each.cpu_times()[:4]) for each in (process, *process.children()))


def work(box: Sandbox, rows: int, limit_s: float) -> None:
    def finished() -> int:
        return int(box.sql("SELECT coalesce(sum(jobs), 0) FROM usage")[0][0])

    child = box.start_logged("benchmarks.null_worker")
    pids = {"worker": child.pid, "Postgres": box.servers.postgres.daemon.pid, "Redis": box.servers.redis.daemon.pid}
    first, started = until(finished), time.perf_counter()
    before, memory, status_s = {name: cpu_s(pid) for name, pid in pids.items()}, [], None
    while (done := finished()) < rows and time.perf_counter() - started < limit_s:
        memory.append(psutil.Process(child.pid).memory_info().rss / _MB)
        if status_s is None and len(memory) > 4:
            status_s = timed(box, "status", _RUN)[0]
        time.sleep(0.5)
    jobs, seconds = done - first, time.perf_counter() - started
    costs = ", ".join(f"{name} {(cpu_s(pid) - before[name]) / jobs * 1e6:.0f}" for name, pid in pids.items())
    connections = box.sql("SELECT count(*) - 1 FROM pg_stat_activity WHERE backend_type = 'client backend'")[0][0]
    print(f"worker: {jobs / seconds:,.0f} jobs/s over {done:,} jobs; CPU us a job: {costs}")
    print(f"  memory {memory[len(memory) // 5]:.0f} MB after a fifth, {memory[-1]:.0f} MB at the end")
    print(
        f"  {connections} connections to Postgres; Redis's peak {box.redis().info()['used_memory_peak'] / _MB:.1f} MB"
    )
    child.terminate()
    child.wait()
    print(
        f"status: {timed(box, 'status', _RUN)[0]:.2f} s"
        + (f", or {status_s:.2f} s beside the worker" if status_s else "")
    )


def main(
    rows: int = 100_000, work_s: Annotated[float, typer.Option(help="Stop the worker after this long.")] = float("inf")
) -> None:
    with sandbox() as box:
        box.env["PYTHONPATH"] = str(Path(__file__).parent.parent)
        box.run("fleet", "up")
        question = "Write a short question about the number {}, and then answer it in one or two plain sentences."
        file = box.write(
            {
                "custom_id": f"row-{i}",
                "messages": [{"role": "user", "content": question.format(i)}],
                "max_tokens": 16 + i % 200,
            }
            for i in range(rows)
        )
        seconds, memory = timed(box, "enqueue", file, "-m", "null", "--name", _RUN)
        print(f"enqueue: {rows / seconds:,.0f} rows/s in {memory:.0f} MB", flush=True)
        work(box, rows, work_s)
        seconds, memory = timed(box, "export", _RUN, "-o", "out.jsonl")
        print(f"export: {rows / seconds:,.0f} rows/s in {memory:.0f} MB")


if __name__ == "__main__":
    typer.run(main)
