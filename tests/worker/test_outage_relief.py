"""When a worker whose server is down leaves its jobs to others. The test sets the time."""

from types import SimpleNamespace

import pytest

from fleet.store.workers import Worker
from tests.worker.scripted import ScriptedBackend
from worker.outage_relief import PATIENCE_S, OutageRelief


class ChatBackend(ScriptedBackend):
    def start(self, prompt, **more):
        return super().start(repr(prompt), **more)


class Scene:
    def __init__(self):
        self.now = 0
        self.steps_aside = 0
        self.backend = ChatBackend()
        self.backend.trouble = "The server cannot be reached."
        self.backend.load = SimpleNamespace(output_tokens=0, running=0)
        self.peer = Worker("peer", "m", 2, ready=True)
        self.relief = OutageRelief(None, Worker("w", "m", 1), self, clock=lambda: self.now)

    def step_aside(self):
        self.steps_aside += 1

    def wait(self, seconds):
        for _ in range(seconds):
            self.relief.tick(self.backend)
            self.now += 1


@pytest.fixture
def scene(monkeypatch):
    scene = Scene()
    monkeypatch.setattr("worker.outage_relief.live_workers", lambda db, model: [scene.peer])
    return scene


def test_the_worker_steps_aside_until_its_probe_is_answered(scene):
    scene.wait(PATIENCE_S)
    assert not scene.steps_aside
    scene.wait(3)
    assert scene.steps_aside == 3
    (probe,) = scene.backend.jobs
    scene.backend.finish(probe)
    scene.backend.trouble = None
    scene.wait(3 * PATIENCE_S)
    assert scene.steps_aside == 3
    assert scene.backend.idle


def test_without_a_healthy_peer_the_jobs_stay_and_no_probe_is_sent(scene):
    scene.peer = Worker("peer", "m", 2, ready=True, trouble="The same server cannot be reached.")
    scene.wait(3 * PATIENCE_S)
    assert not scene.steps_aside
    assert scene.backend.idle


def test_a_server_that_fails_only_some_rows_keeps_its_jobs(scene):
    for _ in range(3 * PATIENCE_S):
        scene.wait(1)
        for probe in list(scene.backend.jobs):
            scene.backend.finish(probe)
    assert not scene.steps_aside


def test_a_request_in_flight_is_not_given_up(scene):
    scene.backend.load.running = 1
    scene.wait(3 * PATIENCE_S)
    assert not scene.steps_aside
