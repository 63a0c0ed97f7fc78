"""Faults in a fleet of two real workers. Whatever happens, each job ends with one result."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import psycopg
import pytest

from benchmarks.fleets import faults
from benchmarks.fleets.sandbox import until
from producer import Client
from tests.harness import prepared_site

LONG = {"prompt": "long", "max_tokens": 2500, "ignore_eos": True}
SPREAD_TRIES = 5
"""A worker that asks Redis a moment late finds that the other has taken both of a small run's tickets."""
LEASE_HOLDERS = (
    "SELECT DISTINCT pid FROM chunks JOIN workers ON worker = name WHERE state = 'leased' AND open_tokens > 0"
)


@pytest.fixture(scope="module")
def _home(tmp_path_factory):
    with closing(prepared_site(tmp_path_factory.mktemp("faults"), MAX_SEQUENCES="16", STALL_TIMEOUT="8s")) as site:
        site.run("fleet", "up")
        site.workers = []
        yield site


@pytest.fixture
def duo(_home, tiny):
    site = _home
    site.workers = [worker for worker in site.workers if worker.poll() is None]
    site.workers += [site.start_logged("worker", "start", "-m", tiny) for _ in range(2 - len(site.workers))]
    pids = {(worker.pid,) for worker in site.workers}
    until(lambda: pids <= set(site.sql("SELECT pid FROM workers WHERE hungry AND seen_at > now() - interval '2s'")))
    site.sql("DELETE FROM workers WHERE seen_at < now() - interval '3s'")
    return site


class Watched:
    """A run that is under way, with `wait` and `stream` attached."""

    def __init__(self, site, name, rows=(LONG,) * 4):
        self.site, self.name = site, site.enqueue(rows, "--name", name)
        with (site.folder / f"{name}.stream").open("w") as output:
            self.readers = [site.start("producer", "stream", name, "--json", stdout=output)]
        self.readers.append(site.start("producer", "wait", name))
        self.lease_holder = psutil.Process(until(lambda: site.sql(LEASE_HOLDERS))[0][0])

    def attempts_at_the_end(self):
        for reader in self.readers:
            assert reader.communicate(timeout=180) and reader.returncode == 0
        assert faults.violations(self.site, self.name, (self.site.folder / f"{self.name}.stream").read_text()) == []
        return {event["attempt"] for event in self.site.read(f"{self.name}.stream") if event["type"] == "done"}


def gone(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def workers_of(site, run):
    return site.sql("SELECT DISTINCT worker FROM usage JOIN runs ON id = run_id WHERE name = %s", run)


def spreads(site, name):
    """Run a few jobs past a subscriber that reads nothing, and return whether both workers did some."""
    with site.subscribed(f"tokenmill:stream:{name}"):
        assert Watched(site, name).attempts_at_the_end() == {1}
    return len(workers_of(site, name)) == 2


def test_a_small_run_spreads_over_the_workers_past_a_stalled_subscriber(duo):
    assert any(spreads(duo, f"small-{number}") for number in range(SPREAD_TRIES))


def test_an_idle_worker_gets_the_jobs_that_another_has_not_started(duo):
    quick = {"prompt": "quick", "max_tokens": 1, "ignore_eos": True}
    # This fills a batch until it is cancelled, which takes a sweep for each share of the jobs behind it.
    # The default max_tokens would end it within a second, and a large one would give it a chunk of its own.
    blocker = {"prompt": "blocker", "n": 16, "max_length": 30_000, "ignore_eos": True}
    behind = {**quick, "prompt": "behind"}
    with Client(duo.settings) as client:
        run = client.enqueue([quick] * 4 + [blocker] + [behind] * 3, name="tail")  # This makes two chunks of four jobs.
        until(lambda: run.status().counts["succeeded"] == 7)
        run.cancel()
        run.wait()
        results = list(run.read())
    assert [result.status for result in results] == ["succeeded"] * 4 + ["cancelled"] + ["succeeded"] * 3
    assert [(result.attempt > 1, result.usage.completion_tokens) for result in results[5:]] == [(True, 1)] * 3
    query = "SELECT worker FROM results JOIN runs ON id = run_id WHERE name = 'tail' AND number >= 5 ORDER BY number"
    blocked_worker, *other_workers = duo.sql(query)
    assert len(other_workers) == 3
    assert blocked_worker not in other_workers


def test_a_frozen_workers_late_writes_are_refused_and_it_goes_back_to_work(duo):
    run = Watched(duo, "frozen")
    run.lease_holder.suspend()
    try:
        until(lambda: duo.sql("SELECT 1 FROM chunks WHERE attempt = 2"))
    finally:
        run.lease_holder.resume()
    assert 2 in run.attempts_at_the_end()
    assert "This worker lost its lease on chunk" in (duo.folder / "children.log").read_text()
    until(lambda: len(duo.sql("SELECT 1 FROM workers WHERE hungry")) == 2)
    assert any(spreads(duo, f"thawed-{number}") for number in range(SPREAD_TRIES))


def test_a_wait_outlasts_an_outage_that_begins_as_its_run_ends(duo, caplog):
    postgres = duo.servers.postgres

    def start_when_missed():
        try:
            until(lambda: "Postgres has gone away" in caplog.text, 20)
        finally:
            faults.restart(duo, postgres)

    def stop_at_the_end(update):
        if update.stage == "generating" and update.is_last:
            postgres.stop()
            pool.submit(start_when_missed)

    name = duo.enqueue([{**LONG, "max_tokens": 1}], "--name", "last moment")
    with ThreadPoolExecutor() as pool, Client(duo.settings, on_progress=stop_at_the_end) as client:
        assert client.run(name).wait().counts["succeeded"] == 1
    assert "Postgres has gone away" in caplog.text


@pytest.mark.parametrize("fault", ["flush", "redis", "postgres"])
def test_workers_wait_and_stream_outlast_the_servers(duo, fault):
    run = Watched(duo, fault, [{**LONG, "max_tokens": 120}] * 1500)
    until(lambda: (duo.folder / f"{fault}.stream").stat().st_size)
    assert any("jobs," in line for line in run.readers[1].stderr)
    if fault == "flush":
        duo.redis().flushall()
    else:
        faults.restart(duo, getattr(duo.servers, fault))
    run.attempts_at_the_end()
    assert all(worker.poll() is None for worker in duo.workers)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_an_engine_is_replaced_and_its_jobs_run_again(duo, fault):
    run = Watched(duo, fault.name)
    (engine,) = run.lease_holder.children()
    engine.send_signal(fault)
    assert 2 in run.attempts_at_the_end()
    assert gone(engine)
    until(
        lambda: (
            run.lease_holder.children()
            and duo.sql("SELECT 1 FROM workers WHERE ready AND pid = %s", run.lease_holder.pid)
        )
    )


def test_sigterm_to_the_whole_process_tree_hands_jobs_back_with_their_tokens(duo):
    with duo.subscribed("tokenmill:stream:term") as read:
        run = Watched(duo, "term")
        for process in (*run.lease_holder.children(recursive=True), run.lease_holder):
            process.terminate()
        events = read()
    assert 2 in run.attempts_at_the_end()
    assert all(event["offset"] > 0 for event in events if event["type"] == "delta" and event["attempt"] == 2)
    assert faults.joined(events) == faults.stored(duo.export("term"))
    assert next(worker for worker in duo.workers if worker.pid == run.lease_holder.pid).wait() == 0


def test_a_killed_workers_jobs_restart_elsewhere_and_its_engine_ends(duo):
    run = Watched(duo, "killed")
    (engine,) = run.lease_holder.children()
    run.lease_holder.kill()
    assert 2 in run.attempts_at_the_end()
    assert gone(engine)


def test_a_killed_producer_leaves_no_part_of_a_run(_home):
    before = _home.sql("SELECT count(*) FROM jobs")
    writers_of_jobs = "SELECT pid FROM pg_locks WHERE relation = 'jobs'::regclass AND mode = 'RowExclusiveLock'"
    with psycopg.connect(_home.database_url) as connection:
        connection.execute("LOCK TABLE chunks IN SHARE MODE")  # This holds the producer after it has written jobs.
        producer = _home.start("producer", "enqueue", _home.write([{"prompt": "a"}] * 1000), "-m", "killed")
        until(lambda: _home.sql(f"{writers_of_jobs} INTERSECT SELECT pid FROM pg_locks WHERE NOT granted"))
        producer.kill()
        producer.wait()
    until(lambda: not _home.sql(writers_of_jobs))
    assert _home.sql("SELECT count(*) FROM jobs") == before
    assert not _home.sql("SELECT 1 FROM runs WHERE model = 'killed'")


def test_fleet_up_recovers_after_every_process_is_killed(_home, tiny):
    if all(worker.poll() is not None for worker in _home.workers):
        _home.start_logged("worker", "start", "-m", tiny)
    _home.enqueue([{**LONG, "max_tokens": 60}] * 1500, "-m", tiny, "--name", "blackout")
    until(lambda: workers_of(_home, "blackout"))
    faults.kill_everything(_home)
    _home.run("fleet", "up", "-m", tiny)
    _home.run("producer", "wait", "blackout")
    assert faults.violations(_home, "blackout") == []
