"""How soon a fleet of two workers on a tiny model obeys an order, and makes up for a killed worker."""

import time

import psutil

from benchmarks.sandbox import sandbox, until
from benchmarks.synthetic import save_tiny

_ENDLESS = [{"prompt": [5], "max_tokens": 30_000, "ignore_eos": True}] * 8
_GENERATING = "SELECT pid FROM chunks JOIN workers ON worker = name WHERE state = 'leased' AND open_tokens > 0"


def main() -> None:
    with sandbox(THREADS="1") as box:
        box.run("fleet", "up")
        model = save_tiny(box.folder / "model")
        for _ in range(2):
            box.start_logged("worker", "start", "-m", model)
        until(lambda: len(box.sql("SELECT 1 FROM workers WHERE ready")) == 2)

        def generating() -> set[int]:
            return {row[0] for row in box.sql(_GENERATING)}

        for order in ("cancel", "pause", "delete"):
            box.enqueue(_ENDLESS, "--name", order)
            until(generating)
            started = time.monotonic()
            box.run("producer", order, order)
            returned = time.monotonic()
            until(lambda: not generating())
            obeyed_s = time.monotonic() - returned
            print(f"{order}: the command takes {returned - started:.1f} s, and {obeyed_s:.1f} s later no job is held")

        box.enqueue(_ENDLESS, "--name", "kill")
        victim, started = until(generating).pop(), time.monotonic()
        psutil.Process(victim).kill()
        until(lambda: box.sql("SELECT 1 FROM chunks WHERE attempt = 2 AND state = 'leased' AND open_tokens > 0"))
        print(f"SIGKILL: {time.monotonic() - started:.1f} s until its jobs have tokens on the other worker")


if __name__ == "__main__":
    main()
