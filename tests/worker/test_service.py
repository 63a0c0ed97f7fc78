"""Real workers, as `worker start` runs them."""

import subprocess

LONG = {"prompt": "long", "max_tokens": 4000, "ignore_eos": True}


def start_worker(site, model, *flags):
    return site.start("worker", "start", "-m", model, *flags, stderr=subprocess.DEVNULL)


def test_a_long_job_does_not_hold_up_the_chunks_behind_it(idle, tiny):
    with idle.subscribed("tokenmill:stream:run") as read:
        idle.enqueue([LONG, *({"prompt": f"{i}", "max_tokens": 2} for i in range(700))], "-m", tiny, "--name", "run")
        start_worker(idle, tiny, "--max-sequences", "16")
        ended = [event["custom_id"] for event in read() if event["type"] == "done"]
    assert len(set(ended)) == len(ended) == 701
    assert ended.index("1") > 130


def test_an_idle_worker_exits_when_told_to(idle, tiny):
    run = idle.enqueue([{"prompt": "a", "max_tokens": 3}], "-m", tiny)
    idle.run("worker", "start", "-m", tiny, "--exit-when-idle", "2s")
    assert idle.status(run)["state"] == "done"


def test_a_start_after_a_warm_up_compiles_nothing(site, tiny):
    site.env |= {"NUMBA_DEBUG_CACHE": "1", "PYTHONUNBUFFERED": "1"}
    del site.env["NUMBA_CACHE_DIR"]
    assert "s were the warm-up" in site.run("worker", "warm", "-m", tiny).stderr
    second = site.run("worker", "warm", "-m", tiny).stdout
    assert f"data loaded from '{site.settings.kernel_cache}" in second
    assert "data saved" not in second
