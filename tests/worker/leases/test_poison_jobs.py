"""Isolating the jobs that crash engines."""

import os

import pytest

from worker.leases import poison_jobs

# Imported by every Python process of the site. The step loop dies when it is given a prompt that begins with 7.
SABOTAGE = """
import os
from engine.core.scheduler import Scheduler

def submit(self, spec, submit=Scheduler.submit):
    if spec.max_tokens > 1 and (spec.prompt[0] == 7 or os.environ.get("BROKEN")):
        os._exit(9)
    submit(self, spec)

Scheduler.submit = submit
"""


@pytest.fixture
def sabotaged(idle, monkeypatch):
    (idle.folder / "sitecustomize.py").write_text(SABOTAGE)
    paths = [str(idle.folder), idle.env.get("PYTHONPATH")]
    monkeypatch.setitem(idle.env, "PYTHONPATH", os.pathsep.join(filter(None, paths)))
    return idle


@pytest.mark.parametrize("jobs", [1, 2, 9, 64])
def test_a_job_is_found_poisonous_within_six_crashes_and_only_alone(jobs):
    numbers = list(range(jobs))
    crashes = 0
    tries = 1
    while not poison_jobs.is_poison(crashes, len(numbers)):
        parts, crashes = poison_jobs.requeue_after_crash(crashes, numbers)
        assert sorted(number for part in parts for number in part) == numbers
        numbers = next(part for part in parts if jobs - 1 in part)
        tries += 1
    assert numbers == [jobs - 1]
    assert poison_jobs.must_run_alone(crashes)
    assert 4 <= tries <= 6


def test_a_job_that_kills_every_engine_fails_alone(sabotaged, tiny):
    run = sabotaged.enqueue([{"prompt": [token], "max_tokens": 50} for token in (5, 6, 7, 8)], "-m", tiny)
    worker = sabotaged.start_logged("worker", "start", "-m", tiny)
    sabotaged.run("producer", "wait", run, expect=1)
    rows = sabotaged.export(run)
    assert [row["status"] for row in rows] == ["succeeded", "succeeded", "failed", "succeeded"]
    assert rows[2]["error"]["code"] == "engine_crash"
    assert worker.poll() is None


def test_a_worker_whose_engine_fails_on_every_job_gives_up_and_fails_none(sabotaged, tiny, monkeypatch):
    monkeypatch.setitem(sabotaged.env, "BROKEN", "1")
    run = sabotaged.enqueue([{"prompt": [5], "max_tokens": 50}], "-m", tiny)
    assert "This worker has given up" in sabotaged.run("worker", "start", "-m", tiny, expect=3).stderr
    assert sabotaged.status(run)["counts"]["queued"] == 1
