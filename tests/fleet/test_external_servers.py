"""Using the user's own Postgres and Redis, which the two URL variables name."""

import json
from contextlib import closing

import psycopg

from tests.harness import Site


def pointed_at(folder, idle, **changes):
    return Site(folder, **{"DATABASE_URL": idle.servers.postgres.url, "REDIS_URL": idle.servers.redis.url} | changes)


def test_a_server_that_is_down_is_named_without_its_password(tmp_path, idle):
    site = pointed_at(tmp_path, idle, DATABASE_URL=f"postgresql://me:secret@/db?host={tmp_path}")
    error = site.run("producer", "status", expect=3).stderr
    assert "Cannot use Postgres" in error
    assert "secret" not in error
    site = pointed_at(tmp_path, idle, REDIS_URL=f"unix://{tmp_path}/none.sock")
    assert "Cannot use Redis" in site.run("producer", "enqueue", site.write([{"prompt": "x"}]), expect=3).stderr


def test_a_missing_or_malformed_url_is_named(tmp_path, idle):
    assert "Set both" in pointed_at(tmp_path, idle, REDIS_URL="").run("fleet", "status", expect=2).stderr
    assert "must look like" in pointed_at(tmp_path, idle, REDIS_URL="host").run("fleet", "status", expect=2).stderr
    assert "must look like" in pointed_at(tmp_path, idle, DATABASE_URL="x").run("fleet", "status", expect=2).stderr


def test_an_empty_database_is_migrated_on_request_and_then_serves_a_run(tmp_path, idle, tiny):
    with psycopg.connect(idle.servers.postgres.url, autocommit=True) as connection:
        connection.execute("CREATE DATABASE fresh")
    url = idle.servers.postgres.url.replace("/postgres?", "/fresh?")
    with closing(pointed_at(tmp_path, idle, DATABASE_URL=url)) as site:
        assert "fleet migrate" in site.run("producer", "status", expect=3).stderr
        site.run("fleet", "migrate")
        producer = site.start("producer", "run", site.write([{"prompt": "x", "max_tokens": 3}]), "-m", tiny, "-o", "-")
        assert any("No worker serves" in line for line in producer.stderr)
        assert [process.pid for process in site.processes()] == [producer.pid]
        site.run("fleet", "up", "-m", tiny)
        assert json.loads(producer.communicate(timeout=60)[0])["status"] == "succeeded"
        assert not (site.settings.home / "postgres").exists()
    assert not site.processes()
