"""The supervisor alone. It counts ticks instead of reading the clock, so minutes pass at once."""

import threading

import pytest

from engine.errors import RequestError
from engine.options import Options
from engine.prompts import Chat
from fleet.errors import UnavailableError
from tests.worker.scripted import ScriptedBackend
from worker.backends.remote.client.errors import ServerRefusedError
from worker.backends.supervisor import TICK_S, Supervisor


class WorkingBackend(ScriptedBackend):
    """It finishes the supervisor's test jobs at once. Only those ignore the EOS token."""

    def start(self, prompt, options, listener, **more):
        job_id = super().start(prompt, options, listener, **more)
        if options.ignore_eos:
            self.finish(job_id)
        return job_id


def supervise(*backends, stall_timeout_s=None, reload_timeout_s=None):
    """A supervisor that gets these backends in turn. An error among them is raised instead."""
    remaining = list(backends)

    def start_backend():
        backend = remaining.pop(0)
        if isinstance(backend, Exception):
            raise backend
        return backend

    return Supervisor(start_backend, stall_timeout_s, reload_timeout_s)


def busy(**settings):
    backend = ScriptedBackend(**settings)
    backend.start("a", Options(), lambda event: None)
    return backend


def tick_for(supervisor, seconds):
    for _ in range(round(seconds / TICK_S)):
        supervisor.tick()


def crash_repeatedly(supervisor, times):
    for _ in range(times):
        supervisor.backend.crash("Out of luck.")
        supervisor.tick()


def test_a_crashed_backend_is_closed_and_replaced():
    first = ScriptedBackend()
    second = WorkingBackend()
    supervisor = supervise(first, second)
    crash_repeatedly(supervisor, 1)
    assert first.is_closed
    assert supervisor.backend is second
    assert supervisor.fatal_error is None


def test_a_backend_that_is_idle_or_makes_steps_is_left_alone():
    supervisor = supervise(ScriptedBackend(), stall_timeout_s=2)
    tick_for(supervisor, 10)
    supervisor.backend.start("a", Options(), lambda event: None)
    for _ in range(10):
        tick_for(supervisor, 1.5)
        supervisor.backend.load.steps += 1
    assert not supervisor.backend.is_closed


@pytest.mark.parametrize(
    ("given_s", "warm_up_s", "slowest_step_s", "expected_s"),
    [(8, 100, 5, 8), (None, 1, 1, 60), (None, 20, 1, 100), (None, 1, 30, 300)],
    ids=["given", "minimum", "five warm-ups", "ten slow steps"],
)
def test_a_backend_is_closed_when_it_stalls_for_the_timeout(given_s, warm_up_s, slowest_step_s, expected_s):
    backend = busy(warm_up_s=warm_up_s)
    supervisor = supervise(backend, stall_timeout_s=given_s)
    tick_for(supervisor, slowest_step_s)
    backend.load.steps += 1
    supervisor.tick()

    tick_for(supervisor, expected_s - TICK_S)
    assert not backend.is_closed
    assert supervisor.stalled_s == expected_s - TICK_S
    supervisor.tick()
    assert backend.is_closed
    assert f"made no step for {expected_s} s" in str(backend.failure)


def test_it_gives_up_after_sixteen_crashes_with_no_success_between_them():
    supervisor = supervise(*(WorkingBackend() for _ in range(40)))
    crash_repeatedly(supervisor, 15)
    supervisor.note_success()
    crash_repeatedly(supervisor, 15)
    assert supervisor.fatal_error is None
    crash_repeatedly(supervisor, 1)
    assert "failed 16 times in a row without finishing a job. Out of luck." in supervisor.fatal_error


def test_it_gives_up_for_good_if_no_replacement_starts():
    first = ScriptedBackend()
    supervisor = supervise(first, UnavailableError("The GPU is gone."), WorkingBackend())
    crash_repeatedly(supervisor, 2)
    assert "The GPU is gone." in supervisor.fatal_error
    assert supervisor.backend is first


def test_a_replacement_that_hangs_on_the_test_job_is_closed_and_never_used():
    first = ScriptedBackend()
    hanging = ScriptedBackend()
    supervisor = supervise(first, hanging, stall_timeout_s=0.01)
    crash_repeatedly(supervisor, 1)
    assert "test job. The engine did not answer in time." in supervisor.fatal_error
    assert hanging.is_closed
    assert supervisor.backend is first


def test_a_replacement_that_does_the_trivial_job_but_crashes_on_an_ordinary_one_is_never_used():
    class Shallow(WorkingBackend):
        def finish(self, job_id):
            if self.jobs[job_id].options.max_tokens > 2:
                self.crash("It fell over.")
            else:
                super().finish(job_id)

    supervisor = supervise(ScriptedBackend(), Shallow())
    crash_repeatedly(supervisor, 1)
    assert "test job. It fell over." in supervisor.fatal_error


@pytest.mark.parametrize(("given_s", "expected_s"), [(20, 20), (None, 1800)])
def test_a_reload_is_timed_from_when_the_running_jobs_have_ended(given_s, expected_s):
    backend = busy()
    backend.reloading = True
    supervisor = supervise(backend, stall_timeout_s=10_000, reload_timeout_s=given_s)
    tick_for(supervisor, 2 * expected_s)
    backend.finish("a")
    tick_for(supervisor, expected_s - TICK_S)
    assert not backend.is_closed
    supervisor.tick()
    assert f"did not load within {expected_s} s" in str(backend.failure)


def test_it_gives_up_on_a_replacement_that_never_loads():
    never = threading.Event()
    starts = [ScriptedBackend, never.wait]
    supervisor = Supervisor(lambda: starts.pop(0)(), None, reload_timeout_s=0.01)
    crash_repeatedly(supervisor, 1)
    never.set()
    assert "raise --reload-timeout" in supervisor.fatal_error


def test_a_stopping_worker_starts_no_replacement():
    first = ScriptedBackend()
    supervisor = supervise(first, WorkingBackend())
    supervisor.stop_restarting()
    crash_repeatedly(supervisor, 1)
    assert supervisor.backend is first
    assert supervisor.fatal_error is None


def test_a_refused_key_ends_the_worker_without_a_restart():
    supervisor = supervise(ScriptedBackend())
    supervisor.backend.failure = ServerRefusedError("The server refuses the key.")
    supervisor.tick()
    assert supervisor.fatal_error.startswith("The server refuses the key.")
    assert supervisor.fatal_code == "engine_refused"


def test_a_backend_that_takes_only_chats_is_tested_with_one():
    class ChatBackend(ScriptedBackend):
        def start(self, prompt, options, listener, **more):
            if not isinstance(prompt, Chat) or options.ignore_eos:
                raise RequestError("it takes only messages", "unsupported_option")
            self.finish(super().start("chat", options, listener, **more))
            return "chat"

    replacement = ChatBackend()
    supervisor = supervise(ScriptedBackend(), replacement)
    crash_repeatedly(supervisor, 1)
    assert supervisor.backend is replacement
    assert supervisor.have_test_jobs_succeeded
