"""Real workers, as `worker start` runs them."""

import json
import signal
import subprocess

import psutil

from tests.harness import joined, stored, until

LONG = {"prompt": "long", "max_tokens": 4000, "ignore_eos": True}


def start_worker(site, model, *flags):
    return site.start("worker", "start", "-m", model, *flags, stderr=subprocess.DEVNULL)


def test_a_long_job_does_not_hold_up_the_chunks_behind_it(idle, tiny):
    with idle.subscribed("tokenmill:stream:run") as read:
        idle.enqueue([LONG, *({"prompt": f"{i}", "max_tokens": 2} for i in range(700))], "-m", tiny, "--name", "run")
        start_worker(idle, tiny, "--max-sequences", "16")
        ended = [event["custom_id"] for event in read() if event["type"] == "done"]
    assert len(set(ended)) == len(ended) == 701
    assert ended.index("1") > 200


def test_a_hand_back_continues_the_stream_and_a_killed_workers_jobs_run_again(idle, tiny):
    def is_delta_of(attempt):
        return lambda event: event["type"] == "delta" and event["attempt"] == attempt

    with idle.subscribed("tokenmill:stream:run") as read:
        idle.enqueue([LONG] * 2, "-m", tiny, "--name", "run")
        first = start_worker(idle, tiny)
        events = read(is_delta_of(1))
        first.send_signal(signal.SIGTERM)
        assert first.wait(timeout=30) == 0
        assert idle.sql("SELECT count(*) FROM snapshots") == [(2,)]

        second = start_worker(idle, tiny)
        events += read(is_delta_of(2))
        (loop,) = psutil.Process(second.pid).children()
        second.kill()
        until(lambda: not loop.is_running() or loop.status() == psutil.STATUS_ZOMBIE)

        start_worker(idle, tiny)
        events += read()
    assert joined(events) == stored(idle.export("run"))
    assert [event["attempt"] for event in events if event["type"] == "done"] == [3, 3]
    assert json.loads(idle.run("producer", "status", "run", "--json").stdout)["usage"]["completion_tokens"] == 8000


def test_a_worker_whose_engine_dies_hands_its_jobs_back_and_says_why(idle, tiny):
    with idle.subscribed("tokenmill:stream:run") as read:
        idle.enqueue([LONG], "-m", tiny, "--name", "run")
        worker = idle.start("worker", "start", "-m", tiny)
        read(lambda event: True)
    psutil.Process(worker.pid).children()[0].kill()
    assert "step loop has ended" in worker.communicate(timeout=60)[1]
    assert worker.returncode == 3
    assert idle.sql("SELECT numbers FROM chunks WHERE state <> 'leased'") == [([1],)]


def test_a_start_after_a_warm_up_compiles_nothing(site, tiny):
    site.env |= {"NUMBA_DEBUG_CACHE": "1"}
    assert "s of it warm-up" in site.run("worker", "warm", "-m", tiny).stderr
    site.env |= {"PYTHONUNBUFFERED": "1"}
    second = site.run("worker", "warm", "-m", tiny).stdout
    assert f"data loaded from '{site.settings.kernel_cache}" in second
    assert "data saved" not in second
