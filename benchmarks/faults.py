"""Things that go wrong with a sandbox's own processes, and what must hold afterwards."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import psutil

from benchmarks.sandbox import Sandbox, until
from fleet.local.binaries import server_bin
from fleet.local.postgres import LocalPostgres
from fleet.local.redis import LocalRedis

Texts = dict[tuple[str, int], str]

_SUMS = "count(*), sum(prompt_tokens), sum(completion_tokens), sum(cached_tokens)"
_OF_RUN = "WHERE run_id = (SELECT id FROM runs WHERE name = %s)"


def restart(box: Sandbox, server: LocalPostgres | LocalRedis) -> None:
    with box.servers.home.control():
        server.stop()
        server.start(server_bin(box.settings))
        server.daemon.wait_until(server.is_ready)


def kill_everything(box: Sandbox, spared: Iterable[int] = ()) -> None:
    def none_left() -> bool:
        doomed = [process for process in box.processes() if process.pid not in spared]
        for process in doomed:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return not doomed

    until(none_left)


def joined(events: Iterable[dict[str, Any]]) -> Texts:
    """Each choice's text, as a reader that follows the protocol rebuilds it."""
    texts: Texts = {}
    for event in events:
        if event["type"] == "delta":
            key = event["custom_id"], event["index"]
            if event["offset"] > len(texts.get(key, "")):
                raise AssertionError(f"a gap before {event}")
            texts[key] = texts.get(key, "")[: event["offset"]] + event["text"]
    return {key: text for key, text in texts.items() if text}


def stored(rows: Iterable[dict[str, Any]]) -> Texts:
    return {(row["custom_id"], c["index"]): c["text"] for row in rows for c in row["choices"] if c["text"]}


def violations(box: Sandbox, run: str, streamed: str | None = None) -> list[str]:
    """For a finished run of rows with `ignore_eos`. `streamed` is the output of `producer stream --json`."""
    rows, report = box.export(run), box.status(run)
    sums = box.sql(f"SELECT {_SUMS} FROM results {_OF_RUN}", run)[0]
    usage = [report["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "cached")]
    checks = {
        "every job succeeded": all(row["status"] == "succeeded" for row in rows),
        "every job has its tokens, no more and no fewer": all(
            row["usage"]["completion_tokens"] == row["input"]["max_tokens"] * row["input"].get("n", 1) for row in rows
        ),
        "each job has one result": sums[0] == len(rows) == report["counts"]["succeeded"],
        "usage is the sum of the results": list(sums[1:]) == usage,
        "no chunk or snapshot is left": not box.sql(
            f"SELECT 1 FROM chunks {_OF_RUN} UNION ALL SELECT 1 FROM snapshots {_OF_RUN}", run, run
        ),
    }
    if streamed is not None:
        events = [json.loads(line) for line in streamed.splitlines()]
        checks["the stream gave the stored text"] = joined(events) == stored(rows)
        checks["the stream ended each job once"] = sum(event["type"] == "done" for event in events) == len(rows)
    return [claim for claim, holds in checks.items() if not holds]
