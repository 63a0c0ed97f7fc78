"""When a worker frees the KV cache of a session."""

from engine.options import Options
from fleet.protocol.jobs import Job, Request
from fleet.store.sessions import close_session, open_session
from tests.worker.scripted import MODEL, ScriptedBackend
from worker.backends.supervisor import Supervisor
from worker.sessions import Sessions


def jobs(idle_s):
    return [Job(1, "1", 0, Request("a", Options(), idle_s=idle_s), None)]


def test_a_sessions_cache_is_freed_once_when_it_is_closed_or_idle(fleet):
    supervisor = Supervisor(ScriptedBackend, None)
    sessions = Sessions(fleet.db, "scripted", supervisor)
    runs = {name: open_session(fleet.db, name, MODEL, "{}", 0) for name in ("in-use", "closed", "idle")}
    sessions.note_finished_jobs("in-use", jobs(idle_s=0))
    sessions.note_finished_jobs("in-use", jobs(idle_s=3600))
    sessions.note_finished_jobs("closed", jobs(idle_s=3600))
    sessions.note_finished_jobs("idle", jobs(idle_s=0))
    sessions.note_finished_jobs("no-session", jobs(idle_s=None))
    close_session(fleet.db, runs["closed"])
    sessions.free_unused()
    sessions.free_unused()
    assert supervisor.backend.released_sessions == ["closed", "idle"]
